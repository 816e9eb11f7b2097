"""Programs in TensorFlow without Keras."""

import tensorflow as tf

from tests.transparency.harness import Programs

program = Programs()
ROWS = {"x": "float[b 4] finite", "returns": "float[b 3] finite"}


class Net(tf.Module):
    def __init__(self):
        super().__init__()
        self.weight = tf.Variable(tf.random.normal([4, 3]))
        self.calls = tf.Variable(0.0, trainable=False)
        self.noise = tf.random.Generator.from_seed(1)

    def __call__(self, x):
        self.calls.assign_add(1.0)
        return tf.tanh(x @ self.weight) + self.calls * self.noise.normal([3])


def descend(model, x):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(model(x) ** 2)
    gradients = tape.gradient(loss, model.trainable_variables)
    for weight, gradient in zip(model.trainable_variables, gradients, strict=True):
        weight.assign_sub(0.1 * gradient)
    return loss, gradients


def call_thrice(run, function):
    for rows in (2, 3, 3):
        run.keep("result", function(run.activation(tf.random.normal([rows, 4]))))
        run.end_step()


@program
def stateful_module_under_a_tape(run):
    model = run.declare(Net(), **ROWS)
    call_thrice(run, lambda x: descend(model, x))


@program
def predicate_that_reads_a_weight_in_a_graph(run):
    model = run.declare(Net(), **ROWS, require=lambda self, x: tf.math.is_finite(x @ self.weight))
    call_thrice(run, tf.function(lambda x: descend(model, x), [tf.TensorSpec([None, None])]))


@program
def graph_with_unknown_sizes(run):
    @tf.function(input_signature=[tf.TensorSpec([None, None])])
    def step(x):
        traced()
        return descend(model, x)

    model, traced = run.declare(Net(), **ROWS), run.counter("traces")
    call_thrice(run, step)


@program
def recurrence_that_autograph_converts(run):
    def unroll(x):
        state = tf.zeros([4])
        for row in x:
            # Iterations that overlap would draw their numbers in any order.
            tf.autograph.experimental.set_loop_options(parallel_iterations=1)
            state = tf.tanh(state + row) if row[0] > 0 else state * tf.random.uniform([], seed=1)
        return state

    call_thrice(run, tf.function(run.declare(unroll, "float[t 4]", returns="float[4] finite")))


@program
def compiled_by_xla_with_a_size_from_the_data(run):
    def mean_of_positive(x):
        return tf.reduce_mean(tf.boolean_mask(x, x[:, 0] > -1), 0)

    mean = run.declare(mean_of_positive, "float[b d]", returns="float[d]")
    run.keep("mean", tf.function(mean, jit_compile=True)(tf.random.normal([6, 4])))


@program
def recomputed_with_a_custom_gradient(run):
    @tf.custom_gradient
    def clip_gradient(x):
        return tf.identity(x), lambda gradient: tf.clip_by_value(gradient, -0.1, 0.1)

    def block(x):
        called()
        return clip_gradient(tf.sin(x))

    def slope(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.reduce_sum(tf.recompute_grad(block)(x) ** 2)
        return tape.gradient(loss, x)

    called = run.counter("block")
    block = run.declare(block, "float[b 4] finite", returns="float[b 4] in [-1, 1]")
    run.keep("slopes", [slope(tf.random.normal([rows, 4])) for rows in (2, 3)])


@program
def shuffled_and_cached_pipeline(run):
    def augment(x):
        return x + tf.random.normal(tf.shape(x), seed=1)

    augment = run.declare(augment, "float[n] finite", returns="float[n] finite")
    rows = tf.data.Dataset.range(1, 7).map(lambda n: tf.ones([n])).map(augment).cache()
    batches = rows.shuffle(6).ragged_batch(2)
    run.keep("two epochs", [list(batches), list(batches), batches.cardinality()])
