"""Every way of running TensorFlow, with the batch unknown while tracing."""

import numpy as np
import pytest
import tensorflow as tf

import tensor_contracts as tc
from tests.expect import python, violation

ROWS = tf.TensorSpec([None, 4])


def plain_loss(pred, target):
    return tf.reduce_sum((pred - target) ** 2)


def box_loss(**more):
    return tc.contract("float32[b 4]", "float32[b 4]", returns="float32[]", **more)(plain_loss)


def traced(function, spec=ROWS, **options):
    return tf.function(function, input_signature=[spec, spec], **options)


def compiled_later(loss):
    concrete = traced(loss).get_concrete_function()
    return traced(lambda a, b: concrete(a, b), jit_compile=True)


def in_dataset(loss):
    def run(a, b):
        pairs = tf.data.Dataset.from_generator(lambda: [(a, b)], output_signature=(ROWS, ROWS))
        return next(iter(pairs.map(loss)))

    return run


def in_cond(loss):
    return traced(lambda a, b: tf.cond(a[0, 0] >= 0, lambda: loss(a, b), lambda: 0.0))


def in_while_loop(loss):
    def step(a, b):
        turn = lambda i, total: (i + 1, total + loss(a, b))  # noqa: E731
        return tf.while_loop(lambda i, _: i < 2, turn, (0, 0.0))[1]

    return traced(step)


def under_tape(loss):
    def gradient(a, b):
        with tf.GradientTape() as tape:
            tape.watch(a)
            value = loss(a, b)
        return tape.gradient(value, a)

    return traced(gradient, tf.TensorSpec(None))


def in_v1_session(loss):
    def run(a, b):
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            x, y = (tf.compat.v1.placeholder(tf.float32, [None, 4]) for _ in range(2))
            return session.run(loss(x, y), {x: a.numpy(), y: b.numpy()})

    return run


WAYS = {
    "eager": lambda loss: loss,
    "function": traced,
    "no autograph": lambda loss: traced(loss, autograph=False),
    "unknown rank": lambda loss: traced(loss, tf.TensorSpec(None)),
    "xla": lambda loss: traced(loss, jit_compile=True),
    "xla, unknown rank": lambda loss: traced(loss, tf.TensorSpec(None), jit_compile=True),
    "compiled later": compiled_later,
    "tf.data": in_dataset,
    "cond": in_cond,
    "while_loop": in_while_loop,
    "tape": under_tape,
    "v1 session": in_v1_session,
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_eight_rows_against_one(way):
    pred, target = tf.random.stateless_uniform([2, 8, 4], [0, 1])
    checked = way(box_loss())
    np.testing.assert_array_equal(checked(pred, target), way(plain_loss)(pred, target))
    with violation("target", says="plain_loss") as caught:
        checked(pred, target[:1])
    text = str(caught.value)
    sizes = ("size 1 on axis 0, but b = 8", "[1] [on axis 0, but b =] [8]", "[0,1,8,0]")
    assert any(form in text for form in sizes), text


def test_mirrored_strategy_on_two_devices():
    done = python("""
        import tensorflow as tf, tensor_contracts as tc
        cpu, = tf.config.list_physical_devices("CPU")
        halves = [tf.config.LogicalDeviceConfiguration()] * 2
        tf.config.set_logical_device_configuration(cpu, halves)
        strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
        loss = tc.contract("[b 4]", "[b 4]")(lambda pred, target: tf.reduce_sum(pred - target))
        @tf.function(input_signature=[tf.TensorSpec([None, 4])] * 2)
        def step(a, b):
            return strategy.reduce("sum", strategy.run(loss, (a, b)), None)
        print(float(step(tf.ones([8, 4]), tf.zeros([8, 4]))))
        try:
            step(tf.ones([8, 4]), tf.zeros([1, 4]))
        except tf.errors.InvalidArgumentError as error:
            print(error)
    """)
    assert done.stdout.startswith("64.0")
    assert "target has size] [1] [on axis 0, but b =] [8]" in done.stdout


class Scorer(tf.Module):
    def __init__(self):
        self.scale = tf.Variable(2.0)

    @tc.contract(pred="float32[b 4]", target="float32[b 4] in [0, 1]")
    @tf.function(input_signature=[ROWS, ROWS])
    def score(self, pred, target):
        return self.scale * plain_loss(pred, target)

    @tc.contract(pred="float32[b 4]", target="float32[b 4] in [0, 1]")
    @tf.function(input_signature=[ROWS, ROWS], jit_compile=True)
    def compiled(self, pred, target):
        return self.scale * plain_loss(pred, target)


def test_saved_model_checks_without_this_package(tmp_path):
    tf.saved_model.save(Scorer(), str(tmp_path))
    program = """
        import sys
        sys.modules["tensor_contracts"] = None
        import tensorflow as tf
        model = tf.saved_model.load(sys.argv[1])
        for method in model.score, model.compiled:
            print(float(method(tf.ones([8, 4]), tf.zeros([8, 4]))))
            for target in tf.zeros([1, 4]), tf.fill([8, 4], 2.0):
                try:
                    method(tf.ones([8, 4]), target)
                except tf.errors.InvalidArgumentError as error:
                    print(error)
    """
    printed = python(program, tmp_path).stdout
    assert printed.count("64.0\n") == 2
    assert printed.count("target has size] [1] [on axis 0, but b =] [8]") == 2
    assert printed.count("target has values that fail: in [0, 1]") == 2


def test_model_converts_to_tflite():
    @tc.contract("float32[b 4] finite", "float32[b 4] in [0, 1]", returns="float32[b]")
    def distance(pred, target):
        return tf.reduce_sum(pred - target, -1)

    concrete = traced(distance, tf.TensorSpec([None, None])).get_concrete_function()
    model = tf.lite.TFLiteConverter.from_concrete_functions([concrete], tf.Module()).convert()
    runner = tf.lite.Interpreter(model_content=model).get_signature_runner()
    (result,) = runner(pred=np.ones((2, 4), "f"), target=np.zeros((2, 4), "f")).values()
    assert result.tolist() == [4, 4]


@pytest.mark.parametrize("warm", [False, True])
def test_autograph_still_converts_the_body(warm):
    @tc.contract("[n]")
    def clipped(x, scale):
        if scale > 0:
            return x * scale
        return x

    eager = tf.ones(2)
    if warm:
        clipped(eager, tf.constant(1.0))
    assert tf.function(clipped)(eager, tf.constant(3.0))[0] == 3
    assert tf.function(lambda scale: clipped(eager, scale))(tf.constant(-1.0))[0] == 1


def test_static_mismatch_is_a_contract_error_while_tracing():
    with pytest.raises(tc.ContractError, match="target has size 5 on axis 1"):
        tf.function(box_loss()).get_concrete_function(ROWS, tf.TensorSpec([None, 5]))


def test_no_node_where_all_is_static():
    def ops(function):
        graph = traced(function, tf.TensorSpec([8, 4])).get_concrete_function().graph
        return [op.type for op in graph.get_operations()]

    assert ops(box_loss()) == ops(plain_loss)


def test_checks_run_before_the_body():
    total = tf.Variable(0.0)
    add = traced(tc.contract("[b 4]", "[b 4]")(lambda x, y: total.assign_add(1.0)))
    with violation("y"):
        add(tf.ones([8, 4]), tf.ones([1, 4]))
    assert total.numpy() == 0


@pytest.mark.parametrize("mode", ["raise", "warn", "off"])
def test_given_static_shape_stays_enforced_in_every_mode(mode):
    shapes = []

    @tc.contract("[b 4]")
    def mean(x):
        shapes.append(x.shape.as_list())
        return tf.reduce_mean(x)

    def caller(x):
        result = mean(x)
        shapes.append(x.shape.rank)
        return result

    with tc.configure(mode=mode):
        function = tf.function(caller).get_concrete_function(tf.TensorSpec(None))
    assert shapes == [[None, 4], None]
    assert function(tf.ones([2, 4])) == 1
    with violation("x"):
        function(tf.ones([2, 5]))


def test_body_that_mutates_its_argument_reaches_the_callers():
    @tc.contract({"x": "[b 4]"})
    def annotate(features):
        features["width"] = features["x"].shape[1]

    def caller(x):
        features = {"x": x}
        annotate(features)
        assert features["x"] is x
        return features["width"]

    assert tf.function(caller).get_concrete_function(tf.TensorSpec(None))(tf.ones([2, 4])) == 4


def test_warn_logs_in_a_running_graph(capfd):
    with tc.configure(mode="warn"):
        assert traced(box_loss())(tf.ones([8, 4]), tf.zeros([1, 4])) == 32
        assert "target has size 1 on axis 0, but b = 8" in capfd.readouterr().err
        assert compiled_later(box_loss())(tf.ones([8, 4]), tf.zeros([8, 4])) == 32
        with pytest.warns(tc.UncheckedWarning, match="XLA cannot log"):
            traced(box_loss(), jit_compile=True)(tf.ones([8, 4]), tf.zeros([1, 4]))


def test_off_adds_no_assert():
    with tc.configure(mode="off"):
        assert traced(box_loss())(tf.ones([8, 4]), tf.zeros([1, 4])) == 32


@pytest.mark.parametrize(
    ("first", "second", "require"),
    [("[n]", "[n]", None), ("[2*k]", "[#m]", None), ("[n]", "[m]", "n % 2 == 0")],
)
def test_data_dependent_sizes_pass_under_xla(first, second, require):
    add = tc.contract(first, second, require=require)(
        lambda x, y: tf.reduce_sum(x) + tf.reduce_sum(y)
    )

    @tf.function(jit_compile=True)
    def masked(x, y):
        return add(tf.boolean_mask(x, x > 0), tf.boolean_mask(y, y > 0))

    assert masked(tf.constant([1.0, -1, 1, -1, -1]), tf.constant([1.0, 1, -1])) == 4


def test_value_check_works_in_vectorized_map():
    function = tc.contract("[4] finite")(lambda x: x * 2)
    mapped = tf.function(lambda x: tf.vectorized_map(function, x), input_signature=[ROWS])
    assert mapped(tf.ones([3, 4])).shape == (3, 4)
    with violation("x"):
        mapped(tf.fill([3, 4], float("nan")))


def test_check_takes_a_size_from_the_graph():
    body = lambda x, y: tc.check(y, "[b 4]", b=tf.shape(x)[0], name="y")  # noqa: E731
    for options in ({}, {"jit_compile": True}):
        assert traced(body, **options)(tf.ones([8, 4]), tf.ones([8, 4])).shape == (8, 4)
        with violation("y"):
            traced(body, **options)(tf.ones([8, 4]), tf.ones([1, 4]))
    with pytest.warns(tc.UncheckedWarning, match="given as None"):
        traced(lambda x, y: tc.check(y, "[b 4]", b=x.shape[0])).get_concrete_function()


def test_devices_are_known_of_variables_and_not_of_graph_tensors():
    variable = tf.Variable([1.0])
    tf.function(lambda: tc.check(variable, "float32[1] @cpu finite") + 1)()
    with pytest.raises(tc.ContractError, match="is on cpu, not on gpu"):
        tf.function(lambda: tc.check(variable, "[1] @gpu"))()
    with pytest.warns(tc.UncheckedWarning, match="device of pred") as caught:
        traced(box_loss(device="cpu")).get_concrete_function()
    assert len([w for w in caught if w.category is tc.UncheckedWarning]) == 1


@pytest.mark.parametrize("in_graph", [False, True])
def test_ragged_and_sparse_tensors(in_graph):
    def run(spec, value):
        function = tc.contract(spec, "[b]")(lambda x, y: y)
        if in_graph:
            hidden = tf.type_spec_from_value(value).most_specific_common_supertype(
                [tf.type_spec_from_value(tf.concat([value] * 2, 0) if ragged else longer)]
            )
            function = tf.function(function, input_signature=[hidden, tf.TensorSpec([None])])
        return function(value, tf.ones(2))

    rows, ragged = tf.ragged.constant([[0.5, 0.5], [1.0]]), True
    run("float32[b _] in (0, 1] sums to 1 over -1", rows)
    for spec in ("[b t]", "[b+1 _]", "[b _] in [0, 1)"):
        with violation("x"):
            run(spec, rows)
    sparse, ragged = tf.sparse.from_dense([[0, 2], [3, 0]]), False
    longer = tf.sparse.from_dense([[0, 2]] * 3)
    run("int32[b 2] in [0, 3]", sparse)
    for spec in ("[b+1 2]", "[b 2] in [1, 3]"):
        with violation("x"):
            run(spec, sparse)


def test_indexed_slices_and_variables_stay_what_they_are():
    table = tf.Variable(tf.ones([5, 2]))

    @tf.function(input_signature=[tf.TensorSpec([None], tf.int32)])
    def step(ids):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.gather(tc.check(table, "[5 2] finite"), ids))
        gradient = tc.check(tape.gradient(loss, table), "float32[5 2] finite")
        assert isinstance(gradient, tf.IndexedSlices)
        return gradient.values

    assert step([0, 3]).shape == (2, 2)


OPEN = [tf.TensorSpec([None, None])]


def test_check_after_the_tape_has_closed_keeps_the_gradient():
    weight = tf.Variable(1.0)

    @tf.function(input_signature=OPEN)
    def gradient(x):
        with tf.GradientTape() as tape:
            y = x * weight
        y = tc.check(y, "[b 4]")
        assert y.shape[1] == 4
        return tape.gradient(y, weight)

    assert gradient(tf.ones((2, 4))) == 8


@pytest.mark.parametrize("by_tape", [False, True])
def test_one_argument_can_be_differentiated_by_another(by_tape):
    @tc.contract(x="float[b 4]", u="float[b]")
    def slope(x, u, tape):
        return tape.gradient(u, x) if by_tape else tf.gradients(u, x)[0]

    @tf.function(input_signature=OPEN)
    def run(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            u = tf.reduce_sum(x * x, 1)
        return slope(x, u, tape)

    assert run(tf.ones((1, 4))).numpy().tolist() == [[2] * 4]
    with violation("x"):
        run(tf.ones((1, 5)))


def test_size_that_dims_bound_in_a_branch_is_bound_anew_outside_it():
    @tf.function(input_signature=OPEN * 2)
    def run(x, y):
        dims = tc.Dims()
        if tf.reduce_sum(x) > 0:
            x = dims.check(x * 2, "[b d]")
        return dims.check(x, "[b d]") + dims.check(y, "[b d]", name="y")

    with pytest.warns(tc.UncheckedWarning, match="another branch"):
        assert run(tf.ones((2, 1)), tf.ones((2, 1))).numpy().tolist() == [[3], [3]]
    with violation("y"):
        run(tf.ones((2, 1)), tf.ones((1, 1)))


def test_open_size_gets_no_hint_of_swapped_axes():
    with violation("pred", "shape") as caught:
        traced(box_loss(), tf.TensorSpec([None, 3])).get_concrete_function()
    assert "Hint" not in str(caught.value)
