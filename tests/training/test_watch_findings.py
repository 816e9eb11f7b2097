"""What a finding of `watch` says, how it is listed, and how it is silenced or made an error."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tensor_contracts as tc


def classifier():
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("scores", nn.Linear(4, 3))
    model.add_module("head", nn.Softmax(1))
    return model, torch.optim.SGD(model.parameters(), 0.1)


def train(model, optimizer, steps=6, loss_of=None, clears=True):
    for step in range(1, steps + 1):
        x, y = torch.randn(8, 4), torch.arange(8) % 3
        if clears:
            optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y) if loss_of is None else loss_of(step, x, y)
        loss.backward()
        optimizer.step()


def findings_of(model, optimizer, **options):
    with pytest.warns(tc.ContractWarning), tc.watch(model, optimizer) as watch:
        train(model, optimizer, **options)
    return [(one.check, one.layer, one.step) for one in watch.findings]


def test_a_finding_warns_once_with_its_place_evidence_and_remedy():
    model, optimizer = classifier()
    with pytest.warns(tc.ContractWarning) as seen, tc.watch(model, optimizer) as watch:
        train(model, optimizer)
    (finding,) = watch.findings
    assert [str(one.message) for one in seen] == [finding.message] == [str(finding)]
    assert (finding.check, finding.layer, finding.step) == ("logits", "head", 1)
    assert finding.line.startswith("test_watch_findings.py:") and "cross_entropy" in finding.line
    assert finding.message == (
        "Contract violated in head (Softmax) at step 1\n"
        "cross_entropy wants logits, but was given probabilities, from a softmax in head.\n"
        f"  at {finding.line}\n\n"
        "Hint: Remove that softmax for training: the loss applies its own.\n\n"
        'If this is meant, silence the check with ignore=["logits"], or --ignore logits.'
    )


@pytest.mark.parametrize(
    "ignore",
    ["logits", ["logits"], {"mode", "logits"}, " Logits ", "mode,logits", "mode, LOGITS steps"],
)
def test_an_ignored_check_finds_nothing(ignore):
    model, optimizer = classifier()
    with tc.watch(model, optimizer, ignore=ignore) as watch:
        train(model, optimizer)
    assert watch.findings == []


def test_ignoring_one_check_leaves_the_others():
    model, optimizer = classifier()
    with pytest.warns(tc.ContractWarning), tc.watch(model, optimizer, ignore="logits") as watch:
        train(model, optimizer, clears=False)
    assert [(one.check, one.step) for one in watch.findings] == [("steps", 3)]


def test_finite_can_be_ignored_by_name():
    model, _ = classifier()
    with tc.watch(model, ignore="finite"):
        assert model(torch.full((2, 4), torch.nan)).isnan().all()


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"ignore": "logit"}, ValueError, "no check named 'logit'. Did you mean logits"),
        ({"ignore": [3]}, TypeError, "names of checks"),
        ({"ignore": True}, TypeError, "names of checks"),
        ({"strict": "yes"}, TypeError, "strict must be True or False"),
    ],
)
def test_a_wrong_option_is_refused(options, error, words):
    with pytest.raises(error, match=words):
        tc.watch(classifier()[0], **options)


def test_strict_raises_before_the_update_and_lists_the_finding():
    model, optimizer = classifier()
    before = model.scores.weight.clone()
    with pytest.raises(tc.ContractError, match="wants logits") as caught:
        with tc.watch(model, optimizer, strict=True) as watch:
            train(model, optimizer)
    assert caught.value.violations[0].path == "head"
    assert [one.check for one in watch.findings] == ["logits"]
    assert model.scores.weight.equal(before)


def test_the_settings_outrank_strict():
    model, optimizer = classifier()
    with tc.configure(mode="warn"), pytest.warns(tc.ContractWarning, match="wants logits"):
        with tc.watch(model, optimizer, strict=True):
            train(model, optimizer)
    with tc.configure(mode="off"), tc.watch(model, optimizer, strict=True) as watch:
        train(model, optimizer)
    assert watch.findings == []


def test_faults_are_found_without_an_optimizer_too():
    model, optimizer = classifier()
    with pytest.warns(tc.ContractWarning), tc.watch(model) as watch:
        train(model, optimizer, clears=False)
    assert [one.check for one in watch.findings] == ["logits", "steps"]


@pytest.mark.parametrize(("start", "found"), [(2, 2), (4, 5), (14, 21)])
def test_a_fault_that_begins_later_is_found_at_the_next_inspected_step(start, found):
    model, optimizer = classifier()

    def loss_of(step, x, y):
        return F.cross_entropy(model(x) if step >= start else model(x).log(), y)

    assert findings_of(model, optimizer, steps=25, loss_of=loss_of) == [("logits", "head", found)]


@pytest.mark.parametrize("at", [3, 11])
def test_labels_that_are_all_ignored_are_found_at_any_step(at):
    model, optimizer = classifier()

    def loss_of(step, x, y):
        return F.nll_loss(model(x).log(), torch.full_like(y, -100) if step == at else y)

    assert findings_of(model, optimizer, steps=12, loss_of=loss_of) == [
        ("labels", "Sequential", at)
    ]


def test_a_softmax_in_compiled_code_is_told_by_its_values():
    model, optimizer = classifier()
    compiled = torch.compile(model, backend="aot_eager")
    assert [check for check, *_ in findings_of(compiled, optimizer)] == ["logits"]


def test_a_compiled_model_that_trains_in_eval_mode_is_found():
    model = nn.Sequential(nn.Linear(4, 3), nn.Dropout()).eval()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    compiled = torch.compile(model, backend="aot_eager")
    assert findings_of(compiled, optimizer) == [("mode", "Sequential", 2)]


def resized_mask(model, x, y):
    scores = model(x[:5]).log()
    masks = F.interpolate((2.0 * (y > 0)).view(1, 1, 8), size=5, mode="linear").long().flatten()
    return F.nll_loss(scores, masks)


def detached_term(model, x, y):
    return F.nll_loss(model(x).log(), y) + 0.1 * F.mse_loss(model(x).detach(), x[:, :3])


def logarithms_as_target(model, x, y):
    return F.kl_div(model(x).log(), x[:, :3].log_softmax(1), reduction="batchmean").nan_to_num()


def column_of_rewards(model, x, y):
    return F.mse_loss(model(x)[:, :1], x[:, :1] + 0.9 * y)


def one_class(model, x, y):
    return F.cross_entropy(model.scores(x)[:, :1], 0 * y) + model(x).square().mean()


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize(
    ("loss_of", "check", "words"),
    [
        (resized_mask, "labels", "had fractions"),
        (detached_term, "weights", "cut from the graph"),
        (logarithms_as_target, "logits", "wants probabilities as its target"),
        (column_of_rewards, "broadcast", "[8 1] against [8]. They broadcast to [8 8]"),
        (one_class, "logits", "scores for one class"),
    ],
)
def test_further_forms_of_a_fault_are_named(loss_of, check, words):
    model, _ = classifier()
    with pytest.warns(tc.ContractWarning), tc.watch(model, finite=False) as watch:
        loss_of(model, torch.randn(8, 4), torch.arange(8) % 3).backward()
    (finding,) = watch.findings
    assert finding.check == check and words in finding.message


def test_a_view_that_swaps_samples_and_time_is_named():
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = nn.GRU(4, 3)

        def forward(self, x):
            return self.cell(x.view(7, 5, 4))[1][0]

    model = Reader()
    with pytest.warns(tc.ContractWarning, match="mixed in time"), tc.watch(model):
        model(torch.randn(5, 7, 4))


@pytest.mark.parametrize(
    ("rate_at", "words"),
    [(lambda step: 0.0, "Its learning rate is 0"), (lambda step: 0.1**step, "has fallen to")],
)
def test_steps_that_change_no_weight_are_named(rate_at, words):
    model, optimizer = classifier()

    def loss_of(step, x, y):
        optimizer.param_groups[0]["lr"] = rate_at(step)
        return F.nll_loss(model(x).log(), y)

    with pytest.warns(tc.ContractWarning, match=words), tc.watch(model, optimizer) as watch:
        train(model, optimizer, 30, loss_of)
    assert [one.check for one in watch.findings] == ["weights"]


def test_a_weight_in_no_optimizer_is_found_also_if_the_run_ends_with_validation():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 3))
    optimizer = torch.optim.SGD(model[0].parameters(), 0.1)
    with pytest.warns(tc.ContractWarning, match="in no optimizer"), tc.watch(model, optimizer):
        train(model, optimizer)
        model.eval()(torch.ones(2, 4))


def test_updates_that_round_away_are_found_also_if_the_rate_ends_at_zero():
    torch.manual_seed(0)
    model = nn.Linear(4, 3).bfloat16()
    model.bias.data[0] = 0  # the one element that can move
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, 20)
    with pytest.warns(tc.ContractWarning, match="rounds"), tc.watch(model, optimizer):
        for _ in range(20):
            optimizer.zero_grad()
            model(torch.randn(8, 4).bfloat16()).square().mean().backward()
            optimizer.step()
            schedule.step()


def test_noisy_targets_for_a_discriminator_draw_nothing():
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def loss_of(step, x, y):
        return F.binary_cross_entropy_with_logits(model(x), 0.7 + torch.rand(8, 1) / 2)

    with tc.watch(model, optimizer) as watch:
        train(model, optimizer, loss_of=loss_of)
    assert not watch.findings


def test_a_column_that_is_looked_up_in_a_weight_is_no_row_of_biases():
    class Means(nn.Embedding):
        def forward(self, ids):
            return self.weight[ids]

    model = Means(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with pytest.warns(tc.ContractWarning, match="broadcast"), tc.watch(model, optimizer):
        train(model, optimizer, loss_of=lambda _, x, y: ((model(y) - x[:, 0]) ** 2).mean())
