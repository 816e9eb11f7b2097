"""PyTorch training programs with one mistake each, which `bug=False` corrects."""

import copy

import torch
import torch.nn.functional as F
from torch import nn


def _mlp(inputs, outputs, drop=0.0):
    middle = [nn.Dropout(drop)] if drop else []
    return nn.Sequential(nn.Linear(inputs, 16), nn.GELU(), *middle, nn.Linear(16, outputs))


def _batch():
    x = torch.randn(16, 6)
    return x, x[:, :3].argmax(1)


def _update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def _adam(model):
    return torch.optim.Adam(model.parameters(), lr=3e-3)


def _train(around, model, steps, objective, optimizer=None):
    optimizer = optimizer or _adam(model)
    with around(model, optimizer):
        for _ in range(steps):
            loss = objective()
            _update(optimizer, loss)
    return loss.item()


def _classify(model):
    x, y = _batch()
    return F.cross_entropy(model(x), y)


def clip_votes_averaged(bug, around):
    """check: logits
    Frame probabilities are averaged over time and then treated as logits."""
    torch.manual_seed(1)
    model = _mlp(6, 3)

    def objective():
        x = torch.randn(8, 5, 6)
        frames = model(x).softmax(-1) if bug else model(x)
        return F.cross_entropy(frames.mean(1), x.mean(1)[:, :3].argmax(1))

    return _train(around, model, 14, objective)


def saliency_map_squashed_early(bug, around):
    """check: logits
    A sigmoid map is upsampled and cropped before a loss that applies its own sigmoid."""
    torch.manual_seed(2)
    model = nn.Sequential(nn.Conv2d(3, 1, 3, 2, 1), nn.Sigmoid() if bug else nn.Identity())

    def objective():
        x = torch.rand(4, 3, 9, 9)
        out = F.interpolate(model(x), scale_factor=2, mode="bilinear")[..., :9, :9]
        return F.binary_cross_entropy_with_logits(out, (x[:, :1] > 0.5).float())

    return _train(around, model, 9, objective)


def distillation_without_logarithm(bug, around):
    """check: logits
    The student's input to the divergence is a softmax where a log-softmax is needed."""
    torch.manual_seed(3)
    model, teacher = _mlp(6, 4), _mlp(6, 4).requires_grad_(False)
    criterion, squash = nn.KLDivLoss(reduction="batchmean"), F.softmax if bug else F.log_softmax

    def objective():
        x = torch.randn(12, 6)
        return 9 * criterion(squash(model(x) / 3, dim=1), (teacher(x) / 3).softmax(1))

    return _train(around, model, 20, objective)


def node_head_replaced(bug, around):
    """check: logits
    The new head lacks the log-softmax that the graph loss relies on."""
    torch.manual_seed(4)
    model, (x, y) = _mlp(6, 3), _batch()
    links, known = torch.eye(16) * 0.7 + torch.eye(16).roll(1, 0) * 0.3, torch.arange(16) < 10

    def objective():
        out = links @ model(x)
        return F.nll_loss((out if bug else out.log_softmax(1))[known], y[known])

    return _train(around, model, 25, objective)


def attention_over_last_axis(bug, around):
    """check: logits
    The pooling weights are normalised over their single unit, so all of them are one."""
    torch.manual_seed(5)
    model = nn.ModuleDict({"score": nn.Linear(6, 1, bias=False), "head": _mlp(6, 3)})

    def objective():
        x = torch.randn(8, 5, 6)
        pooled = (F.softmax(model["score"](x), dim=-1 if bug else 1) * x).sum(1)
        return F.cross_entropy(model["head"](pooled), x[:, 0, :3].argmax(1))

    return _train(around, model, 11, objective)


def tagger_normalised_over_time(bug, around):
    """check: logits
    The log-softmax runs over positions, so the tags' scores are not log-probabilities."""
    torch.manual_seed(6)
    model = nn.Sequential(nn.Embedding(10, 6), _mlp(6, 4), nn.LogSoftmax(1 if bug else 2))

    def objective():
        words = torch.randint(10, (5, 9))
        return F.nll_loss(model(words).flatten(0, 1), words.flatten() % 4)

    return _train(around, model, 16, objective)


def masks_saved_as_bytes(bug, around):
    """check: labels
    The foreground is 255 in the stored masks, and reaches the binary loss unscaled."""
    torch.manual_seed(7)
    model = nn.Conv2d(1, 1, 3, padding=1)

    def objective():
        x = torch.rand(4, 1, 8, 8)
        mask = ((x > 0.8).to(torch.uint8) * 255).float()
        return nn.BCEWithLogitsLoss()(model(x), mask if bug else mask / 255)

    return _train(around, model, 7, objective)


def link_signs_as_targets(bug, around):
    """check: labels
    Edge labels of -1 and 1, made for a hinge loss, go to binary cross-entropy."""
    torch.manual_seed(8)
    model = nn.Embedding(20, 4)

    def objective():
        a, b = torch.randint(20, (2, 24))
        sign = ((a + b) % 2 * 2 - 1).float()
        score = (model(a) * model(b)).sum(1)
        return F.binary_cross_entropy_with_logits(score, sign if bug else (sign + 1) / 2)

    return _train(around, model, 18, objective)


def answers_truncated_away(bug, around):
    """check: labels
    Long prompts push the answer past the cut, and some batches have no label left."""
    torch.manual_seed(9)
    model = nn.Sequential(nn.Embedding(12, 6), _mlp(6, 12))
    prompts = iter([3, 4, 2, 9, 5, 3, 10, 4, 9, 2])

    def objective():
        ids = torch.randint(12, (2, 12))
        labels = ids.masked_fill(torch.arange(12) < next(prompts), -100)
        keep = slice(None, 8) if bug else slice(-8, None)
        return F.cross_entropy(model(ids[:, keep])[:, :-1].mT, labels[:, keep][:, 1:])

    return _train(around, model, 10, objective)


def ratings_counted_from_one(bug, around):
    """check: labels
    Star ratings from one to five are used as the numbers of five classes.
    raises: IndexError"""
    torch.manual_seed(10)
    model = _mlp(6, 5)

    def objective():
        x = torch.randn(16, 6)
        stars = x[:, :5].argmax(1) + 1
        return F.cross_entropy(model(x), stars if bug else stars - 1)

    return _train(around, model, 8, objective)


def temporal_difference_target(bug, around):
    """check: broadcast
    Gathered action values keep their column axis, and the targets are flat."""
    torch.manual_seed(11)
    model = _mlp(4, 2)
    target = copy.deepcopy(model).requires_grad_(False)

    def objective():
        state = torch.randn(12, 4)
        q = model(state).gather(1, torch.randint(2, (12, 1)))
        goal = state[:, 0] + 0.9 * target(state.flip(1)).amax(1)
        return F.smooth_l1_loss(q if bug else q.squeeze(1), goal)

    return _train(around, model, 30, objective)


def policy_ratio_times_advantage(bug, around):
    """check: broadcast
    A column of advantages multiplies flat ratios, so each action gets every advantage."""
    torch.manual_seed(12)
    model = _mlp(4, 3)

    def objective():
        state, action = torch.randn(10, 4), torch.randint(3, (10,))
        logp = torch.distributions.Categorical(logits=model(state)).log_prob(action)
        ratio, gain = (logp + 1.1).exp(), state[:, :1] if bug else state[:, 0]
        return -torch.min(ratio * gain, ratio.clamp(0.8, 1.2) * gain).mean()

    return _train(around, model, 13, objective)


def gaussian_likelihood_of_flat_targets(bug, around):
    """check: broadcast
    Means and deviations are columns, so each is scored against all targets of the batch."""
    torch.manual_seed(13)
    model = _mlp(6, 2)

    def objective():
        x = torch.randn(14, 6)
        mean, log_std = model(x).chunk(2, 1)
        y = x.sum(1, keepdim=not bug)
        return -torch.distributions.Normal(mean, log_std.exp()).log_prob(y).mean()

    return _train(around, model, 22, objective)


def importance_weights_as_column(bug, around):
    """check: broadcast
    A column of sample weights times flat losses makes a square, and the weighting is lost."""
    torch.manual_seed(14)
    model = _mlp(6, 3)

    def objective():
        x, y = _batch()
        weight = torch.rand(16, 1)
        each = F.cross_entropy(model(x), y, reduction="none")
        return (each * (weight if bug else weight[:, 0])).mean()

    return _train(around, model, 12, objective)


class _Factors(nn.Module):
    def __init__(self, bug):
        super().__init__()
        self.bug = bug
        self.user, self.item, self.bias = nn.Embedding(9, 4), nn.Embedding(7, 4), nn.Embedding(7, 1)

    def forward(self, user, item, rating):
        bias = self.bias(item)
        guess = (self.user(user) * self.item(item)).sum(1) + (bias if self.bug else bias[:, 0])
        return (guess - rating).pow(2).mean().sqrt()


def item_bias_not_squeezed(bug, around):
    """check: broadcast
    The item bias is a column, and turns the model's ratings into a square."""
    torch.manual_seed(15)
    model = _Factors(bug)

    def objective():
        user, item = torch.randint(9, (12,)), torch.randint(7, (12,))
        return model(user, item, (user + item) % 5 + 1.0)

    return _train(around, model, 17, objective)


def curriculum_outgrows_positions(bug, around):
    """check: index
    Sequences lengthen during training until they pass the table of positions.
    raises: IndexError"""
    torch.manual_seed(16)
    model = nn.ModuleDict({"place": nn.Embedding(12 if bug else 20, 6), "out": _mlp(6, 6)})
    lengths = iter(range(4, 19))

    def objective():
        x = torch.randn(3, next(lengths), 6)
        return F.mse_loss(model["out"](x + model["place"](torch.arange(x.shape[1]))), x)

    return _train(around, model, 15, objective)


def null_class_without_row(bug, around):
    """check: index
    The label for unconditional guidance is one past the class table.
    raises: IndexError"""
    torch.manual_seed(17)
    model = nn.ModuleDict({"label": nn.Embedding(3 if bug else 4, 6), "net": _mlp(6, 6)})

    def objective():
        (x, y), noise = _batch(), torch.randn(16, 6)
        hint = F.embedding(y.masked_fill(torch.rand(16) < 0.05, 3), model["label"].weight)
        return F.mse_loss(model["net"](x + noise + hint), noise)

    return _train(around, model, 19, objective)


class _Attention(nn.Module):
    def __init__(self, bug):
        super().__init__()
        self.bug, self.qkv, self.out = bug, nn.Linear(12, 36, bias=False), nn.Linear(12, 12)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(2, (3, 3, 4)).permute(2, 0, 3, 1, 4)
        weights = (torch.einsum("bhid,bhjd->bhij", q, k) / 2).softmax(-1)
        mixed = torch.einsum("bhij,bhjd->bhid", weights, v)
        return self.out((mixed if self.bug else mixed.transpose(1, 2)).reshape(x.shape))


def heads_merged_after_einsum(bug, around):
    """check: layout
    The heads are merged while they still precede the positions."""
    torch.manual_seed(18)
    model, x = _Attention(bug), torch.randn(2, 7, 12)
    return _train(around, model, 10, lambda: F.mse_loss(model(x), x.roll(1, 1)))


def feature_map_viewed_as_tokens(bug, around):
    """check: layout
    A channels-first map is viewed as tokens by width, which mixes channels with pixels."""
    torch.manual_seed(19)
    model = nn.ModuleDict({"patch": nn.Conv2d(3, 6, 2, 2), "head": _mlp(6, 3)})

    def objective():
        x = torch.randn(4, 3, 8, 10)
        h = model["patch"](x)
        tokens = h.view(4, -1, 6) if bug else h.flatten(2).transpose(1, 2)
        return F.cross_entropy(model["head"](tokens).mean(1), x.mean((2, 3)).argmax(1))

    return _train(around, model, 8, objective)


def embeddings_viewed_for_convolution(bug, around):
    """check: layout
    Word vectors are reshaped, not transposed, into the channels of a convolution."""
    torch.manual_seed(20)
    model = nn.ModuleDict({"embed": nn.Embedding(15, 6), "conv": nn.Conv1d(6, 2, 3)})

    def objective():
        words = torch.randint(15, (8, 11))
        h = model["embed"](words)
        h = h.reshape(8, 6, 11) if bug else h.permute(0, 2, 1)
        return F.cross_entropy(model["conv"](h).amax(2), (words == 3).any(1).long())

    return _train(around, model, 21, objective)


def pixel_scores_flattened_in_place(bug, around):
    """check: layout
    Class maps are flattened into rows of classes without moving the class axis last."""
    torch.manual_seed(21)
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.ReLU(), nn.Conv2d(8, 3, 1))

    def objective():
        x = torch.randn(2, 3, 5, 7)
        out = model(x) if bug else model(x).permute(0, 2, 3, 1)
        return F.cross_entropy(out.reshape(-1, 3), x.argmax(1).flatten())

    return _train(around, model, 12, objective)


class _Screen(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 2))

    def forward(self, frames):
        return self.net(frames.float() / 255.0)


def frames_scaled_by_wrapper_too(bug, around):
    """check: scale
    The environment already gives unit frames, and the network divides by 255 again."""
    torch.manual_seed(22)
    model = _Screen()

    def objective():
        frames = torch.randint(256, (6, 3, 8, 8)).float()
        action = (frames[:, 0, 4, 4] > 127).long()
        return F.cross_entropy(model(frames / 255 if bug else frames), action)

    return _train(around, model, 15, objective)


def head_swapped_after_optimizer(bug, around):
    """check: weights
    The optimizer holds the old head, and the one that replaced it never learns.
    raises: under watch, since the fault is certain"""
    torch.manual_seed(23)
    model = _mlp(6, 10)
    early = _adam(model)
    model[-1] = nn.Linear(16, 3)
    return _train(around, model, 16, lambda: _classify(model), early if bug else None)


class _Gated(nn.Module):
    def __init__(self, bug):
        super().__init__()
        self.net = _mlp(6, 3)
        gain = torch.ones(6)
        self.gain = nn.Parameter(gain).to(torch.float64) if bug else nn.Parameter(gain.double())

    def forward(self, x):
        return self.net((x * self.gain).float())


def parameter_lost_by_cast(bug, around):
    """check: weights
    Casting the parameter gives a plain tensor, which the module does not register."""
    torch.manual_seed(24)
    model = _Gated(bug)
    return _train(around, model, 13, lambda: _classify(model))


def class_centres_in_no_optimizer(bug, around):
    """check: weights
    The centre loss has weights of its own, and the optimizer was given only the network's."""
    torch.manual_seed(25)
    model = nn.ModuleDict({"net": _mlp(6, 3), "centres": nn.Embedding(3, 3)})

    def objective():
        x, y = _batch()
        out = model["net"](x)
        return F.cross_entropy(out, y) + 0.1 * F.mse_loss(out, model["centres"](y))

    return _train(around, model, 24, objective, _adam(model["net"] if bug else model))


def features_rewrapped_as_tensor(bug, around):
    """check: weights
    The audio features are copied through a list, which cuts their encoder from the loss."""
    torch.manual_seed(26)
    model = nn.ModuleDict({"audio": _mlp(3, 4), "text": _mlp(3, 4), "fuse": nn.Linear(8, 3)})

    def objective():
        x, y = _batch()
        audio = model["audio"](x[:, :3])
        audio = torch.tensor(audio.tolist()) if bug else audio
        return F.cross_entropy(model["fuse"](torch.cat([audio, model["text"](x[:, 3:])], 1)), y)

    return _train(around, model, 20, objective)


def warmup_rounded_down(bug, around):
    """check: weights
    Integer division keeps the warm-up factor at zero, so no step changes a weight."""
    torch.manual_seed(27)
    model = _mlp(6, 3)
    optimizer = _adam(model)
    factor = (lambda n: (n + 1) // 100) if bug else (lambda n: (n + 1) / 100)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
    with around(model, optimizer):
        for _ in range(40):
            loss = _classify(model)
            _update(optimizer, loss)
            schedule.step()
    return loss.item()


def decoder_gradients_never_cleared(bug, around):
    """check: steps
    The encoder's optimizer is cleared twice, and the decoder's never."""
    torch.manual_seed(28)
    model = nn.Sequential(_mlp(6, 3), _mlp(3, 6))
    first, second = _adam(model[0]), _adam(model[1])
    with around(model, [first, second]):
        for _ in range(18):
            x = torch.randn(16, 6)
            first.zero_grad()
            (first if bug else second).zero_grad()
            loss = F.mse_loss(model(x), x)
            loss.backward()
            first.step()
            second.step()
    return loss.item()


def accumulation_cleared_each_batch(bug, around):
    """check: steps
    Gradients are cleared on every batch, so three of each four are lost before the step."""
    torch.manual_seed(29)
    model = _mlp(6, 3)
    optimizer = _adam(model)
    with around(model, optimizer):
        for step in range(32):
            if bug or step % 4 == 0:
                optimizer.zero_grad()
            loss = _classify(model) / 4
            loss.backward()
            if step % 4 == 3:
                optimizer.step()
    return loss.item()


def cleared_after_clipping(bug, around):
    """check: steps
    The gradients are zeroed between clipping and the step, which leaves only weight decay."""
    torch.manual_seed(30)
    model = _mlp(6, 3)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.1)
    with around(model, optimizer):
        for _ in range(11):
            model.zero_grad(set_to_none=False)
            loss = _classify(model)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            if bug:
                model.zero_grad(set_to_none=False)
            optimizer.step()
    return loss.item()


def value_optimizer_never_steps(bug, around):
    """check: steps
    The policy's optimizer is stepped in the place of the value network's."""
    torch.manual_seed(31)
    model = nn.ModuleDict({"policy": _mlp(6, 3), "value": _mlp(6, 1)})
    policy, value = _adam(model["policy"]), _adam(model["value"])
    with around(model, [policy, value]):
        for _ in range(35):
            _update(policy, _classify(model["policy"]))
            x = torch.randn(16, 6)
            value.zero_grad()
            loss = F.mse_loss(model["value"](x), x[:, :1])
            loss.backward()
            (policy if bug else value).step()
    return loss.item()


def left_in_eval_after_first_epoch(bug, around):
    """check: mode
    Validation switches to eval mode, and the later epochs train without switching back."""
    torch.manual_seed(32)
    model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), _mlp(8, 3, 0.2))
    optimizer = _adam(model)
    with around(model, optimizer):
        for _ in range(4):
            if not bug:
                model.train()
            for _ in range(7):
                _update(optimizer, _classify(model))
            model.eval()
            with torch.no_grad():
                loss = _classify(model)
    return loss.item()


class _Causal(nn.Module):
    def __init__(self, bug):
        super().__init__()
        self.bug, self.qkv = bug, nn.Linear(6, 18, bias=False)

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        rate = 0.2 if self.bug or self.training else 0.0
        return F.scaled_dot_product_attention(q, k, v, dropout_p=rate, is_causal=True)


def attention_dropout_ignores_mode(bug, around):
    """check: mode
    The attention's dropout rate is passed whatever the mode, so validation is noisy."""
    torch.manual_seed(33)
    model, x = _Causal(bug), torch.randn(8, 5, 6)
    optimizer = _adam(model)
    with around(model, optimizer):
        for _ in range(2):
            model.train()
            for _ in range(6):
                _update(optimizer, F.mse_loss(model(x[:4]), x[:4]))
            model.eval()
            with torch.no_grad():
                loss = F.mse_loss(model(x[4:]), x[4:])
    return loss.item()


def accuracy_measured_in_train_mode(bug, around):
    """check: mode
    Accuracy is measured without eval mode, so held-out data moves the running statistics."""
    torch.manual_seed(34)
    model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3))
    optimizer, held = _adam(model), [_batch() for _ in range(3)]
    with around(model, optimizer):
        for _ in range(3):
            model.train()
            for _ in range(8):
                _update(optimizer, _classify(model))
            if not bug:
                model.eval()
            with torch.inference_mode():
                hits = sum((model(x).argmax(1) == y).sum().item() for x, y in held)
    return hits / 48
