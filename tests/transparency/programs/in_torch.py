"""Programs in PyTorch."""

import contextlib
import copy
import pickle
import random
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import tensor_contracts as tc
from tests.transparency.harness import Programs

program = Programs(watchable=True)
ROWS = {"x": "float[b 4] finite", "returns": "float[b 3] finite"}
SEQUENCES = {"x": "float[b t 4] finite", "returns": "float[b t 3] finite"}


class Net(nn.Module):
    """`middle` works on 8 features, between two linear layers."""

    def __init__(self, *middle):
        super().__init__()
        self.first, self.last = nn.Linear(4, 8), nn.Linear(8, 3)
        self.middle = nn.Sequential(*middle or [nn.Tanh(), nn.Dropout()])

    def forward(self, x):
        return self.last(self.middle(self.first(x)))


class Apply(nn.Module):
    """A layer that is `function(self, x)`, and has these attributes."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.function(self, x)


def rows():
    return torch.randn(6, 4)


def sequences():
    return torch.randn(2, 5, 4)


def backward(run, model, x):
    loss = run.activation(model(run.activation(x))).float().square().mean()
    loss.backward()
    return loss


def train(run, model, batch=rows, step=backward, optimizer=None, given=True):
    """Three steps. `step` makes the gradients. `watch` is `given` the optimizer, or is not."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    with run.watched(model, optimizer if given else None):
        for _ in range(3):
            optimizer.zero_grad()
            run.keep("loss", step(run, model, batch()))
            run.keep("gradients", [weight.grad for weight in model.parameters()])
            optimizer.step()
            run.end_step()


def recurrent(layer):
    return Net(Apply(lambda self, x: self.layer(x)[0], layer=layer))


@program
def dropout_and_batch_norm(run):
    model = Net(nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Dropout())
    train(run, run.declare(model, **ROWS, verify={"independent": "b", "sizes": {"b": 3}}))


@program
def log_probabilities_with_a_verified_backward_pass(run):
    model = nn.Sequential(recurrent(nn.GRU(8, 8, batch_first=True)), nn.Dropout(), nn.LogSoftmax(2))
    x, returns = "float[b t 4] in [-9, 9] within 1 unique not all 0", "[b t c] exp sums to 1 over c"
    model = run.declare(model, x, returns=returns, verify={"backward": True, "causal": "t"})
    train(run, model, sequences)


@program
def gru(run):
    model = recurrent(nn.GRU(8, 8, 2, batch_first=True, dropout=0.5))
    train(run, run.declare(model, **SEQUENCES), sequences)


@program
def packed_lstm(run):
    def read(self, x):
        lengths = [x.shape[1], *[1] * (len(x) - 1)]
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True)
        return nn.utils.rnn.pad_packed_sequence(self.lstm(packed)[0], batch_first=True)[0]

    model = Net(Apply(read, lstm=nn.LSTM(8, 4, bidirectional=True)))
    train(run, run.declare(model, **SEQUENCES), sequences)


@program
def hidden_state_carried_between_steps(run):
    def carry(self, x):
        y, hidden = self.gru(x, self.hidden)
        self.hidden = hidden.detach()
        return y

    model = Net(Apply(carry, gru=nn.GRU(8, 8, batch_first=True), hidden=None))
    train(run, run.declare(model, **SEQUENCES, verify={"sizes": {"b": 2}}), sequences)


@program
def transformer_trained_and_evaluated(run):
    model = Net(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True))
    model = run.declare(model, **SEQUENCES, verify={"independent": "b"})
    train(run, model, sequences)
    with run.watched(model.eval()), torch.no_grad():  # which takes the fused path
        run.keep("output", model(sequences()))


@program
def convolutions_with_heads_folded_into_the_batch(run):
    def fold(self, x):
        folded = self.conv(x.reshape(-1, 2, 4))
        return folded.reshape(x.shape)

    model = Net(Apply(fold, conv=nn.Conv1d(2, 2, 3, padding=1)), nn.Dropout1d())
    train(run, run.declare(model, **SEQUENCES), sequences)


@program
def state_of_every_kind(run):
    def remember(self, x):
        self.calls += 1
        self.sizes.append(len(x))
        self.notes["means"].append(x.mean().item())
        self.settings.scale *= 0.9
        self.average.lerp_(x.detach().mean(0), 0.1)
        return x * self.settings.scale - self.average + self.calls

    layer = Apply(remember, calls=0, sizes=[], notes={"means": []}, average=torch.zeros(8))
    layer.settings = types.SimpleNamespace(scale=1.0)
    train(run, run.declare(Net(layer), **ROWS))


@program
def randomness_from_every_source(run):
    def shake(self, x):
        scale = random.random() + np.random.rand() + self.numbers.random()
        return x * scale + torch.randn(x.shape, generator=self.generator) + torch.rand_like(x)

    sources = {"numbers": np.random.default_rng(1), "generator": torch.Generator().manual_seed(1)}
    train(run, run.declare(Net(Apply(shake, **sources)), **ROWS))


@program
def key_value_cache(run):
    def attend(self, x):
        self.cache.append(x)
        past = torch.cat(self.cache, 1)
        return functional.scaled_dot_product_attention(x, past, past)

    model = Net(Apply(attend, cache=[])).eval()
    model = run.declare(model, **SEQUENCES, verify={"sizes": {"b": 2}})
    with run.watched(model), torch.inference_mode():
        for length in (3, 1, 1):
            run.keep("output", run.activation(model(run.activation(torch.randn(2, length, 4)))))
            run.end_step()


@program
def table_cached_at_the_first_call(run):
    def place(self, x):
        if not hasattr(self, "table"):
            self.register_buffer("table", torch.randn(x.shape[1], 8), persistent=False)
        return x + self.table

    train(run, run.declare(Net(Apply(place)), **SEQUENCES, verify={"sizes": {"t": 7}}), sequences)


@program
def lazy_layers(run):
    train(run, run.declare(Net(nn.LazyLinear(8), nn.LazyLinear(8)), **ROWS))


@program
def hooks_of_every_kind(run):
    model = Net(nn.Tanh(), Apply(lambda self, x: x.reshape(-1, 4).reshape(-1, 8)))
    for name, layer in model.named_modules():
        layer.register_forward_pre_hook(run.counter(f"before {name}"))
        layer.register_forward_hook(run.counter(f"after {name}"))
    model.first.register_forward_hook(lambda layer, args, output: run.activation(output) * 2)
    model.middle.register_forward_hook(lambda layer, args, output: run.activation(output))
    model.last.register_full_backward_hook(run.counter("backward"))
    model.last.weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
    model.first.weight.register_post_accumulate_grad_hook(run.counter("accumulated"))
    optimizer = torch.optim.Adam(model.parameters())
    optimizer.register_step_pre_hook(run.counter("step"))
    model = run.declare(model, **ROWS)
    with nn.modules.module.register_module_forward_hook(run.counter("after any layer")):
        train(run, model, optimizer=optimizer)


def checkpointed(run, reentrant):
    block = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Tanh())
    block.register_forward_pre_hook(run.counter("block"))
    block = run.declare(block, "float[b 8] finite", returns="float[b 8] in [-1, 1]")
    layer = Apply(lambda self, x: checkpoint(self.block, x, use_reentrant=reentrant), block=block)
    train(run, run.declare(Net(layer), **ROWS))


@program
def checkpointing(run):
    checkpointed(run, reentrant=False)


@program
def reentrant_checkpointing(run):
    checkpointed(run, reentrant=True)


@program
def predicates_and_an_inherited_contract_in_a_checkpoint(run):
    class Block(nn.Module):
        def forward(self, x, **options):
            return x

    class Squashing(Block):
        def forward(self, features, **options):
            return (features * options["gain"]).tanh()

    require = [lambda x: x.square().sum(1).sqrt() >= 0, lambda returns: returns.abs() <= 1]
    if run.way.uses_contracts:
        tc.contract("float[b 8]", gain="float[]", require=require, inherit=True)(Block)
    layer = Apply(
        lambda self, x: checkpoint(self.block, x, gain=2.0, use_reentrant=False), block=Squashing()
    )
    bounded = {"require": lambda self, returns: returns @ self.last.weight < 1e9}
    train(run, run.declare(Net(layer), **ROWS, **bounded))


@program
def gradients_from_several_threads(run):
    def step(run, model, x):
        def gradients(part):
            return torch.autograd.grad(model(part).sum(), list(model.parameters()))

        with ThreadPoolExecutor(2) as pool:
            parts = list(pool.map(gradients, x.unbind()))
        for weight, *grads in zip(model.parameters(), *parts, strict=True):
            weight.grad = sum(grads)

    model = run.declare(recurrent(nn.GRU(8, 8, batch_first=True)), **SEQUENCES)
    train(run, model, lambda: torch.randn(4, 2, 5, 4), step)


@program
def accumulation_and_clipping_with_no_optimizer_given(run):
    def step(run, model, x):
        losses = [backward(run, model, part).detach() for part in x.chunk(3)]
        return losses, nn.utils.clip_grad_norm_(model.parameters(), 0.1)

    train(run, run.declare(Net(), **ROWS), step=step, given=False)


@program
def gradient_penalty(run):
    def step(run, model, x):
        x = run.activation(x).requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        slope.square().sum().backward()
        model(x.detach()).sum().backward()
        return slope

    train(run, run.declare(Net(), **ROWS), step=step)


@program
def jacobians_and_gradients_by_sample(run):
    def loss(weights, x):
        return torch.func.functional_call(model, weights, x[None]).sum()

    model = run.declare(Net(nn.Tanh()), "float[b 4]", returns="float[b 3]")
    with run.watched(model):
        run.keep("vectorized", torch.autograd.functional.jacobian(model, rows(), vectorize=True))
        run.keep("forward mode", torch.func.jacfwd(model)(rows()))
        by_sample = torch.vmap(torch.func.grad(loss), (None, 0))
        run.keep("by sample", by_sample(dict(model.named_parameters()), rows()))


@program
def autocast_with_a_scaler_that_overflows(run):
    model = run.declare(Net(), **ROWS)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24, backoff_factor=2.0**-8)
    with run.watched(model, optimizer):
        for _ in range(4):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = model(run.activation(rows())).float().square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            run.keep("loss and scale", [loss, scaler.get_scale()])
            del loss
            run.end_step()


@program
def weights_that_are_computed_tied_frozen_or_clamped(run):
    def clamp(self, x):
        self.linear.weight.data.clamp_(-0.2, 0.2)
        return self.linear(x) + functional.linear(x, self.linear.weight.T)

    model = Net(
        nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)),
        nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)),
        Apply(clamp, linear=nn.Linear(8, 8)),
    )
    model.first.requires_grad_(False)
    train(run, run.declare(model, **ROWS))


@program
def sparse_embedding_that_is_renormalized(run):
    def step(run, model, tokens):
        run.activation(model(tokens)).square().mean().backward()

    model = nn.Sequential(nn.Embedding(10, 4, max_norm=1.0, sparse=True), Net())
    model = run.declare(model, "int64[b t] in [0, 10)", returns="float[b t 3] finite")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    tokens = torch.randint(10, (2, 5))  # no activation, since the sparse gradient holds them
    train(run, model, lambda: tokens, step, optimizer)


@program
def temperature_outside_the_model(run):
    def step(run, model, x):
        loss = functional.cross_entropy(model(x) / temperature, torch.randint(3, (len(x),)))
        loss.backward()
        return loss, temperature.grad

    model, temperature = Net(), nn.Parameter(torch.ones(()))
    optimizer = torch.optim.AdamW([*model.parameters(), temperature])
    train(run, run.declare(model, **ROWS), step=step, optimizer=optimizer)


@program
def optimizer_that_calls_a_closure(run):
    def closure():
        called()
        optimizer.zero_grad()
        return backward(run, model, x.clone())

    model, x, called = run.declare(Net(nn.Tanh()), **ROWS), rows(), run.counter("closure")
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)
    with run.watched(model, optimizer):
        for _ in range(2):
            run.keep("loss", optimizer.step(closure))
            run.end_step()


@program
def two_networks_trained_in_turn(run):
    maker, judge = run.declare(Net(), **ROWS), nn.Linear(3, 1)
    optimizers = [torch.optim.Adam(net.parameters()) for net in (maker, judge)]
    with run.watched(nn.ModuleDict({"maker": maker, "judge": judge}), optimizers):
        for sign, optimizer in [*zip((1, -1), optimizers, strict=True)] * 2:
            optimizer.zero_grad()
            run.keep("loss", sign * judge(run.activation(maker(rows()))).mean()).backward()
            optimizer.step()
            run.end_step()


@program
def declared_between_forward_and_backward(run):
    model = Net(nn.BatchNorm1d(8), nn.Dropout())
    train(run, model)
    loss = model(rows()).sum()
    model = run.declare(model, **ROWS, verify={"sizes": {"b": 3}})
    loss.backward()
    run.keep("gradients", [weight.grad for weight in model.parameters()])
    train(run, model)


@program
def copied_and_pickled_while_it_trains(run):
    def step(run, model, x):
        twins = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
        loss = backward(run, model, x)
        nn.init.zeros_(twins[0].first.weight)
        return loss, [twin(x) for twin in twins], list(twins[1].state_dict())

    train(run, run.declare(Net(), **ROWS), step=step)


@program
def error_caught_inside_the_model(run):
    def fall_back(self, x):
        with contextlib.suppress(RuntimeError):
            return self.narrow(x)
        return x

    model = Net(Apply(fall_back, narrow=nn.Linear(2, 2).requires_grad_(False)), nn.Dropout())
    train(run, run.declare(model, **ROWS))


@program(unchecked="cannot log, and the mode is 'warn'")
def compiled_whole(run):
    torch.compiler.reset()
    model = run.declare(Net(), **ROWS)
    train(run, torch.compile(model, fullgraph=True, backend="aot_eager"))


@program
def compiled_with_a_graph_break_and_changing_sizes(run):
    def compiler(graph, inputs):
        compiled()
        return graph

    torch.compiler.reset()
    compiled, sizes = run.counter("graphs"), iter((3, 4, 5))
    layer = Apply(lambda self, x: x if x.sum() > -1e9 else -x)
    model = run.declare(Net(layer), **ROWS)
    layer.compile(backend=compiler, dynamic=True)
    train(run, model, lambda: torch.randn(next(sizes), 4))


@program
def losses_of_every_kind_through_inspected_and_plain_steps(run):
    model = run.declare(Net(), **ROWS)
    optimizers = [torch.optim.Adam(part.parameters()) for part in (model.first, model.last)]
    with run.watched(model, optimizers):
        for _ in range(9):
            scores, labels = run.activation(model(rows())), torch.randint(3, (6,))
            loss = functional.cross_entropy(scores, labels, label_smoothing=0.1)
            loss += functional.nll_loss(scores.log_softmax(1), labels)
            loss += functional.binary_cross_entropy(scores.sigmoid(), torch.rand(6, 3))
            run.keep("loss", loss).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            del scores, loss
            run.end_step()
        with torch.no_grad():
            run.keep("validation", functional.cross_entropy(model.eval()(rows()), labels))


@program(suspect=True)
def softmax_before_a_cross_entropy(run):
    def step(run, model, x):
        loss = functional.cross_entropy(run.activation(model(x)).softmax(1), torch.arange(6) % 3)
        loss.backward()
        return loss

    train(run, run.declare(Net(), **ROWS), step=step)


def with_one_bad_step(run, bad_layer):
    """The second batch is zero, which `bad_layer` makes a NaN of. That step is left out."""

    def step(run, model, x):
        loss = backward(run, model, x)
        if not all(weight.grad.isfinite().all() for weight in model.parameters()):
            model.zero_grad()
        return loss

    def count(self, x):
        self.calls += 1
        return x

    model = Net(bad_layer, Apply(count, calls=0), nn.Dropout(), nn.GRUCell(8, 8))
    model.first = nn.Linear(4, 8, bias=False)
    for name, layer in model.named_modules():
        layer.register_forward_hook(run.counter(name))
    model.first.weight.register_hook(run.counter("gradient"))
    batches = iter([rows(), torch.zeros(6, 4), rows()])
    model = run.declare(model, "float[b 4]", returns="float[b 3]")
    train(run, model, lambda: next(batches).clone(), step, given=False)


@program(faulty=True)
def nan_in_the_forward_pass_of_one_step(run):
    with_one_bad_step(run, Apply(lambda self, x: x / x.norm()))


@program(faulty=True)
def nan_in_the_backward_pass_of_one_step(run):
    with_one_bad_step(run, Apply(lambda self, x: x.abs().sqrt()))


@program
def properties_and_a_condition_through_training_and_evaluation(run):
    x = "float[*b 4] contiguous detached"
    returns = "float[*b ... 3] requires_grad if self.training else float[*b 3]"
    model = run.declare(Net(), x, returns=returns)
    train(run, model)
    with torch.no_grad():
        run.keep("without gradients", model(rows()))
        run.keep("evaluated", model.eval()(rows()))


@program
def data_that_was_audited_against_other_data(run):
    x, y = torch.randn(24, 4), torch.arange(24) % 3
    train_set = torch.utils.data.TensorDataset(x[:18], y[:18])
    if run.way.uses_contracts:
        assert tc.audit(train_set, against=(x[18:], y[18:])).ok
    run.keep("data", [x, y, x.untyped_storage().resizable()])
    batches = iter(torch.utils.data.DataLoader(train_set, 6, shuffle=True))
    train(run, run.declare(Net(), **ROWS), lambda: next(batches)[0].clone())
