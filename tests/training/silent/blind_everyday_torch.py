"""Correct PyTorch training programs, each of which resembles a fault."""

import copy
import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune


def _mlp(inputs, outputs, drop=0.0):
    middle = [nn.Dropout(drop)] if drop else []
    return nn.Sequential(nn.Linear(inputs, 16), nn.GELU(), *middle, nn.Linear(16, outputs))


def _block(inputs, outputs):
    conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU())


def _batch(rows=16, width=6, classes=3):
    x = torch.randn(rows, width)
    return x, x[:, :classes].argmax(1)


def _update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def _adam(model):
    return torch.optim.Adam(model.parameters(), lr=3e-3)


def segmentation_with_dice(around):
    """kind: logits
    The softmax feeds the Dice term only, and cross-entropy gets resized raw scores."""
    torch.manual_seed(1)
    model = nn.Sequential(_block(3, 8), nn.MaxPool2d(2), nn.Conv2d(8, 3, 1))
    optimizer = _adam(model)
    with around(model, optimizer):
        for _ in range(12):
            x = torch.rand(4, 3, 8, 8)
            mask = x.argmax(1)
            scores = F.interpolate(model(x), size=8, mode="bilinear")
            p, hot = scores.softmax(1), F.one_hot(mask, 3).movedim(-1, 1)
            dice = 2 * (p * hot).sum((0, 2, 3)) / (p + hot).sum((0, 2, 3))
            loss = F.cross_entropy(scores, mask) + 1 - dice.mean()
            _update(optimizer, loss)
    return loss.item()


def pointer_generator(around):
    """kind: logits
    A gated mix of two distributions is a distribution, and its logarithm goes to nll_loss."""
    torch.manual_seed(2)
    model = nn.ModuleDict({"embed": nn.Embedding(12, 8), "out": _mlp(8, 13), "key": _mlp(8, 8)})
    optimizer = _adam(model)
    with around(model, optimizer):
        for _ in range(15):
            source = torch.randint(12, (6, 5))
            memory = model["embed"](source)
            state = memory.mean(1)
            attention = torch.einsum("btd,bd->bt", model["key"](memory), state).softmax(1)
            words, gate = model["out"](state).split([12, 1], 1)
            gate = gate.sigmoid()
            p = (gate * words.softmax(1)).scatter_add(1, source, (1 - gate) * attention)
            loss = F.nll_loss((p + 1e-12).log(), source[:, 0])
            _update(optimizer, loss)
    return loss.item()


def mixture_of_experts_classifier(around):
    """kind: logits
    The router's softmax weights the experts' logits, so the weighted sum is still logits."""
    torch.manual_seed(3)
    model = nn.ModuleDict(
        {"router": nn.Linear(6, 3), "experts": nn.ModuleList(_mlp(6, 3) for _ in range(3))}
    )
    optimizer = _adam(model)
    with around(model, optimizer):
        for _ in range(18):
            x, y = _batch()
            gates = model["router"](x).softmax(-1)
            votes = torch.stack([expert(x) for expert in model["experts"]], 1)
            loss = F.cross_entropy((gates.unsqueeze(-1) * votes).sum(1), y)
            _update(optimizer, loss)
    return loss.item()


def self_distillation_with_centering(around):
    """kind: logits
    The sharpened teacher probabilities are the target, and the student gives logits."""
    torch.manual_seed(4)
    student = _mlp(6, 10, 0.1)
    teacher = copy.deepcopy(student).requires_grad_(False).eval()
    optimizer, center = _adam(student), torch.zeros(10)
    with around(nn.ModuleDict({"student": student, "teacher": teacher}), optimizer):
        for _ in range(22):
            x = torch.randn(16, 6)
            raw = teacher(x)
            target = ((raw - center) / 0.04).softmax(-1)
            loss = F.cross_entropy(student(x + 0.1 * torch.randn_like(x)) / 0.1, target)
            _update(optimizer, loss)
            center = 0.9 * center + 0.1 * raw.mean(0)
            for old, new in zip(teacher.parameters(), student.parameters(), strict=True):
                old.data.mul_(0.99).add_(new.data, alpha=0.01)
    return loss.item()


def augmentation_consistency(around):
    """kind: logits
    The clamped logarithm of the mean of three softmaxes is a proper input to kl_div."""
    torch.manual_seed(5)
    model = _mlp(6, 3)
    optimizer = _adam(model)
    with around(model, optimizer):
        for _ in range(9):
            x, y = _batch()
            scores = [model(x + noise * torch.randn_like(x)) for noise in (0, 0.2, 0.4)]
            ps = [s.softmax(1) for s in scores]
            middle = (sum(ps) / 3).clamp(1e-7, 1).log()
            spread = sum(F.kl_div(middle, p, reduction="batchmean") for p in ps)
            loss = F.cross_entropy(scores[0], y) + 4 * spread
            _update(optimizer, loss)
    return loss.item()


def attention_pooling_over_bags(around):
    """kind: logits
    The softmax runs over a bag's instances, although the scorer has one unit."""
    torch.manual_seed(6)
    model = nn.ModuleDict({"score": nn.Linear(6, 1, bias=False), "head": _mlp(6, 1)})
    optimizer = _adam(model)
    with around(model, optimizer):
        for size in (5, 3, 1, 8, 4, 6, 1, 7, 2, 9):
            bag = torch.randn(size, 6)
            pooled = (model["score"](bag).softmax(0) * bag).sum(0)
            label = (bag[:, 0].max() > 1).float().view(1)
            loss = F.binary_cross_entropy(model["head"](pooled).sigmoid(), label)
            _update(optimizer, loss)
    return loss.item()


def speech_with_ctc_and_frame_loss(around):
    """kind: labels
    CTC reads the padded transcripts by their lengths, and padded frames are ignored."""
    torch.manual_seed(7)
    model = nn.ModuleDict({"rnn": nn.GRU(5, 8, batch_first=True), "out": nn.Linear(8, 6)})
    optimizer = _adam(model)
    with around(model, optimizer):
        for _ in range(8):
            audio, text = torch.randn(3, 12, 5), torch.randint(1, 6, (3, 4))
            text[0, 2:] = -1
            phones = audio.argmax(-1) + 1
            phones[0, 8:] = -1
            logp = model["out"](model["rnn"](audio)[0]).log_softmax(-1)
            loss = F.ctc_loss(logp.transpose(0, 1), text, (8, 12, 12), (2, 4, 4))
            loss = loss + 0.3 * F.nll_loss(logp.transpose(1, 2), phones, ignore_index=-1)
            _update(optimizer, loss)
    return loss.item()


def tasks_with_missing_labels(around):
    """kind: labels
    A task with no labels in a batch is summed and divided by a count of at least one."""
    torch.manual_seed(8)
    model = _mlp(6, 6)
    log_variance = nn.Parameter(torch.zeros(2))
    optimizer = torch.optim.Adam([*model.parameters(), log_variance], lr=3e-3)
    with around(model, optimizer):
        for step in range(14):
            x, y = _batch()
            rare = (y + 1) % 3 if step % 3 == 2 else torch.full_like(y, -100)
            first, second = model(x).chunk(2, 1)
            extra = F.cross_entropy(second, rare, reduction="sum") / (rare >= 0).sum().clamp(min=1)
            terms = torch.stack([F.cross_entropy(first, y), extra])
            loss = (terms * (-log_variance).exp() + 0.1 * log_variance).sum()
            _update(optimizer, loss)
    return loss.item()


def mixup_with_soft_targets(around):
    """kind: labels
    The fractional targets are whole distributions over the classes."""
    torch.manual_seed(9)
    model = _mlp(6, 3)
    optimizer = _adam(model)
    with around(model, optimizer):
        for _ in range(27):
            x, y = _batch()
            share, hot = torch.rand(()).item(), F.one_hot(y, 3).float()
            scores = model(x.lerp(x.flip(0), share))
            loss = F.cross_entropy(scores, hot.lerp(hot.flip(0), share), label_smoothing=0.1)
            _update(optimizer, loss)
    return loss.item()


def molecule_assays_with_gaps(around):
    """kind: labels
    Assays that were not run are -1, and their elementwise losses are masked before the mean."""
    torch.manual_seed(10)
    model = _mlp(6, 4)
    optimizer = _adam(model)
    with around(model, optimizer):
        for _ in range(11):
            x = torch.randn(16, 6)
            y = (x[:, :4] > 0).float().masked_fill(torch.rand(16, 4) < 0.3, -1)
            each = F.binary_cross_entropy_with_logits(model(x), y, reduction="none")
            loss = torch.where(y >= 0, each, 0).sum() / (y >= 0).sum()
            _update(optimizer, loss)
    return loss.item()


def segmentation_with_void_border(around):
    """kind: labels
    The label 255 is the loss's ignore_index, and masks are resized by nearest neighbour."""
    torch.manual_seed(11)
    model = nn.Sequential(_block(3, 6), nn.Conv2d(6, 3, 3, 2, 1))
    optimizer, criterion = _adam(model), nn.CrossEntropyLoss(ignore_index=255)
    with around(model, optimizer):
        for _ in range(7):
            x = torch.rand(3, 3, 12, 12)
            mask = x.argmax(1, keepdim=True).float()
            mask[..., :3], mask[0] = 255, 255
            loss = criterion(model(x), F.interpolate(mask, size=6).squeeze(1).long())
            _update(optimizer, loss)
    return loss.item()


def cox_partial_likelihood(around):
    """kind: broadcast
    Times are compared in pairs to build the risk sets, and each patient gives one term."""
    torch.manual_seed(12)
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 1, bias=False))
    optimizer = _adam(model)
    with around(model, optimizer):
        for _ in range(20):
            x = torch.randn(16, 6)
            time, event = (-x[:, 0]).exp(), (torch.rand(16) < 0.7).float()
            risk = model(x).squeeze(1)
            at_risk = (time >= time[:, None]).float()
            loss = -((risk - (risk.exp() * at_risk).sum(1).log()) * event).sum() / event.sum()
            _update(optimizer, loss)
    return loss.item()


def quantile_q_learning(around):
    """kind: broadcast
    Each predicted quantile is set against each target quantile, with the batch kept apart."""
    torch.manual_seed(13)
    model = _mlp(4, 16)
    target, optimizer = copy.deepcopy(model), _adam(model)
    taus, rows = (torch.arange(8) + 0.5) / 8, torch.arange(8)
    with around(model, optimizer):
        for step in range(25):
            state, action = torch.randn(8, 4), torch.randint(2, (8,))
            with torch.no_grad():
                future = target(state.roll(1, 1)).view(8, 2, 8)
                goal = state[:, :1] + 0.9 * future[rows, future.mean(2).argmax(1)]
            error = goal[:, None, :] - model(state).view(8, 2, 8)[rows, action][:, :, None]
            loss = ((taus[:, None] - (error < 0).float()).abs() * error.abs()).mean()
            _update(optimizer, loss)
            if step % 10 == 9:
                target.load_state_dict(model.state_dict())
    return loss.item()


def vector_quantised_autoencoder(around):
    """kind: broadcast
    Row norms meet code norms to make a table of distances, which only picks the nearest code."""
    torch.manual_seed(14)
    model = nn.ModuleDict({"enc": _mlp(6, 4), "codes": nn.Embedding(16, 4), "dec": _mlp(4, 6)})
    optimizer = _adam(model)
    with around(model, optimizer):
        for _ in range(16):
            x = torch.randn(16, 6)
            z, book = model["enc"](x), model["codes"].weight
            distance = z.pow(2).sum(1, keepdim=True) + book.pow(2).sum(1) - 2 * z @ book.T
            q = model["codes"](distance.argmin(1))
            loss = F.mse_loss(model["dec"](z + (q - z).detach()), x)
            loss = loss + F.mse_loss(q, z.detach()) + 0.25 * F.mse_loss(z, q.detach())
            _update(optimizer, loss)
    return loss.item()


def mixture_density_regression(around):
    """kind: broadcast
    A column of targets is set against all of its own row's component means."""
    torch.manual_seed(15)
    model = _mlp(2, 15)
    optimizer = _adam(model)
    with around(model, optimizer):
        for _ in range(30):
            x = torch.randn(5, 2)
            weight, mean, log_std = model(x).chunk(3, 1)
            logp = -0.5 * ((x[:, :1].sin() - mean) / log_std.exp()) ** 2 - log_std
            loss = -(logp + weight.log_softmax(1)).logsumexp(1).mean()
            _update(optimizer, loss)
    return loss.item()


def detection_with_box_matching(around):
    """kind: broadcast
    Pairwise overlaps choose the matches, and the loss is taken on matched pairs alone."""
    torch.manual_seed(16)
    model = _mlp(6, 4)
    optimizer = _adam(model)
    with around(model, optimizer):
        for _ in range(10):
            raw, corner = model(torch.randn(5, 6)).sigmoid(), torch.rand(5, 2) / 2
            boxes = torch.cat([raw[:, :2] / 2, raw[:, :2] / 2 + raw[:, 2:] / 2], 1)
            truth = torch.cat([corner, corner + 0.3], 1)
            low = torch.max(boxes[:, None, :2], truth[:, :2])
            inter = (torch.min(boxes[:, None, 2:], truth[:, 2:]) - low).clamp(min=0).prod(2)
            areas = [(b[:, 2:] - b[:, :2]).prod(1) for b in (boxes, truth)]
            best, match = (inter / (areas[0][:, None] + areas[1] - inter)).max(0)
            loss = F.l1_loss(boxes[match], truth) + (1 - best).mean()
            _update(optimizer, loss)
    return loss.item()


def diffusion_with_snr_weights(around):
    """kind: broadcast
    Noise levels broadcast over features, and the weights multiply one loss for each sample."""
    torch.manual_seed(17)
    model = nn.ModuleDict({"time": nn.Embedding(20, 8), "net": _mlp(16, 8)})
    optimizer, alpha = _adam(model), torch.linspace(0.99, 0.8, 20).cumprod(0)
    with around(model, optimizer):
        for _ in range(33):
            x, noise, t = torch.randn(8, 8), torch.randn(8, 8), torch.randint(20, (8,))
            noisy = alpha[t, None].sqrt() * x + (1 - alpha[t, None]).sqrt() * noise
            guess = model["net"](torch.cat([noisy, model["time"](t)], 1))
            snr = alpha[t] / (1 - alpha[t])
            each = F.mse_loss(guess, noise, reduction="none").mean(1)
            loss = (each * snr.clamp(max=5) / snr).mean()
            _update(optimizer, loss)
    return loss.item()


def clipped_relative_positions(around):
    """kind: index
    Distances beyond the window share the table's end rows by design."""
    torch.manual_seed(18)
    model = nn.ModuleDict({"bias": nn.Embedding(7, 1), "qkv": nn.Linear(6, 18)})
    optimizer = _adam(model)
    with around(model, optimizer):
        for length in range(4, 17):
            x, places = torch.randn(3, length, 6), torch.arange(length)
            bias = model["bias"]((places[:, None] - places).clamp(-3, 3) + 3).squeeze(-1)
            q, k, v = model["qkv"](x).chunk(3, -1)
            loss = F.mse_loss((q @ k.mT / math.sqrt(6) + bias).softmax(-1) @ v, x.roll(1, 1))
            _update(optimizer, loss)
    return loss.item()


def recommender_with_hashed_items(around):
    """kind: index
    Large item ids are hashed into the table, and the bag's offsets are not row numbers."""
    torch.manual_seed(19)
    model = nn.ModuleDict(
        {"history": nn.EmbeddingBag(11, 4, sparse=True), "item": nn.Embedding(11, 4, sparse=True)}
    )
    optimizer = torch.optim.SparseAdam(list(model.parameters()), lr=0.01)
    with around(model, optimizer):
        for _ in range(19):
            user = model["history"](torch.randint(10**6, (32,)) % 11, torch.arange(0, 32, 4))
            liked, other = model["item"](torch.randint(10**6, (2, 8)) % 11)
            loss = -F.logsigmoid((user * (liked - other)).sum(1)).mean()
            _update(optimizer, loss)
    return loss.item()


def graph_with_padded_neighbours(around):
    """kind: index
    A missing neighbour is -1, which picks the row of zeros appended for that purpose."""
    torch.manual_seed(20)
    model = nn.ModuleDict({"message": _mlp(6, 8), "head": nn.Linear(14, 3)})
    optimizer, (x, y) = _adam(model), _batch(20)
    neighbours = torch.randint(-1, 20, (20, 5))
    with around(model, optimizer):
        for _ in range(24):
            heard = F.pad(model["message"](x), (0, 0, 0, 1))[neighbours].sum(1)
            logp = model["head"](torch.cat([x, heard], 1)).log_softmax(1)
            loss = F.nll_loss(logp[:12], y[:12])
            _update(optimizer, loss)
    return loss.item()


def channel_shuffle_and_subpixel_head(around):
    """kind: layout
    Every regrouping of channels has the transpose that it needs."""
    torch.manual_seed(21)
    model = nn.ModuleDict({"stem": _block(3, 8), "up": nn.Conv2d(8, 12, 1, groups=2)})
    optimizer = _adam(model)
    with around(model, optimizer):
        for _ in range(6):
            large = torch.rand(2, 3, 8, 8)
            h = model["stem"](F.avg_pool2d(large, 2))
            h = h.view(2, 2, 4, 4, 4).transpose(1, 2).reshape(2, 8, 4, 4)
            h = model["up"](h).view(2, 3, 2, 2, 4, 4).permute(0, 1, 4, 2, 5, 3)
            loss = F.l1_loss(h.reshape(2, 3, 8, 8), large)
            _update(optimizer, loss)
    return loss.item()


def attention_pool_with_one_query(around):
    """kind: layout
    With one query, heads can be merged without a transpose and no element changes place."""
    torch.manual_seed(22)
    model = nn.ModuleDict({"q": nn.Linear(6, 12), "kv": nn.Linear(6, 24), "o": nn.Linear(12, 3)})
    optimizer = _adam(model)
    with around(model, optimizer):
        for _ in range(13):
            x = torch.randn(5, 7, 6)
            q = model["q"](x.mean(1)).view(5, 3, 1, 4)
            k, v = model["kv"](x).view(5, 7, 2, 3, 4).permute(2, 0, 3, 1, 4)
            pooled = F.scaled_dot_product_attention(q, k, v).reshape(5, 1, 12)
            loss = F.cross_entropy(model["o"](pooled)[:, 0], x.mean(1)[:, :3].argmax(1))
            _update(optimizer, loss)
    return loss.item()


def spatial_attention_channels_first(around):
    """kind: layout
    Heads are laid out as [batch, head, width, pixel], so they merge with a plain reshape."""
    torch.manual_seed(23)
    model = nn.ModuleDict({"qkv": nn.Conv2d(4, 24, 1, bias=False), "out": nn.Conv2d(8, 4, 1)})
    optimizer = _adam(model)
    with around(model, optimizer):
        for _ in range(17):
            x = torch.randn(3, 4, 3, 5)
            q, k, v = model["qkv"](x).reshape(3, 3, 2, 4, 15).unbind(1)
            mixed = v @ (q.mT @ k / 2).softmax(-1).mT
            loss = F.mse_loss(model["out"](mixed.reshape(3, 8, 3, 5)), x)
            _update(optimizer, loss)
    return loss.item()


def video_frames_folded_into_batch(around):
    """kind: layout
    Frames come channels last, are permuted, and then fold into the batch and out of it."""
    torch.manual_seed(24)
    frame = nn.Sequential(_block(3, 4), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    model = nn.ModuleDict({"frame": frame, "time": nn.Conv1d(4, 2, 3)})
    optimizer = _adam(model)
    with around(model, optimizer):
        for _ in range(8):
            clips = torch.rand(4, 3, 6, 6, 3)
            h = frame(clips.permute(0, 1, 4, 2, 3).reshape(12, 3, 6, 6)).view(4, 3, 4)
            loss = F.cross_entropy(model["time"](h.mT).squeeze(2), torch.arange(4) % 2)
            _update(optimizer, loss)
    return loss.item()


class _Pixels(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(2, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64, 3))

    def forward(self, frames):
        return self.net(frames / 255.0)


def policy_from_dark_frames(around):
    """kind: scale
    The frames are in 0 to 255 and divided once; they are black apart from a few sprites."""
    torch.manual_seed(25)
    model = _Pixels()
    optimizer = _adam(model)
    with around(model, optimizer):
        for step in range(21):
            frames = (torch.rand(8, 2, 6, 6) < min(step, 3) * 0.02).float() * 236
            policy = torch.distributions.Categorical(logits=model(frames))
            action = policy.sample()
            reward = (action == 1).float()
            loss = -(policy.log_prob(action) * (reward - 0.3) + 0.01 * policy.entropy()).mean()
            _update(optimizer, loss)
    return loss.item()


def autoencoder_of_quantised_pixels(around):
    """kind: scale
    Unit pixels are multiplied by 255, rounded and divided again, so their range is kept."""
    torch.manual_seed(26)
    model = nn.ModuleDict({"enc": _mlp(12, 6), "dec": _mlp(3, 12)})
    optimizer = _adam(model)
    with around(model, optimizer):
        for step in range(26):
            x = (torch.rand(8, 12) * 255).round() / 255
            mean, log_var = model["enc"](x + (torch.rand_like(x) - 0.5) / 255).chunk(2, 1)
            z = mean + (log_var / 2).exp() * torch.randn_like(mean)
            kl = (mean**2 + log_var.exp() - 1 - log_var).mean() / 2
            loss = F.binary_cross_entropy(model["dec"](z).sigmoid(), x) + step / 26 * kl
            _update(optimizer, loss)
    return loss.item()


def second_order_meta_learning(around):
    """kind: weights
    The adapted weights are functions of the registered ones, which the outer step updates."""
    torch.manual_seed(27)
    model = _mlp(1, 1)
    optimizer = _adam(model)
    with around(model, optimizer):
        for _ in range(7):
            optimizer.zero_grad()
            for phase in torch.rand(3):
                x, slow = torch.randn(10, 1), dict(model.named_parameters())
                y = (x + phase).sin()
                grads = torch.autograd.grad(
                    F.mse_loss(model(x[:5]), y[:5]), list(slow.values()), create_graph=True
                )
                fast = {n: p - 0.1 * g for (n, p), g in zip(slow.items(), grads, strict=True)}
                loss = F.mse_loss(torch.func.functional_call(model, fast, x[5:]), y[5:])
                loss.backward()
            optimizer.step()
    return loss.item()


class _LowRank(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.down = nn.Parameter(torch.randn(base.in_features, 2) / 3)
        self.up = nn.Parameter(torch.zeros(2, base.out_features))

    def forward(self, x):
        return self.base(x) + x @ self.down @ self.up


def adapters_with_warmup_from_zero(around):
    """kind: weights
    The base is frozen, one factor starts at zero, and the rate rises from zero."""
    torch.manual_seed(28)
    model = nn.Sequential(_LowRank(nn.Linear(6, 8)), nn.ReLU(), _LowRank(nn.Linear(8, 3)))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.01)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, step / 10))
    with around(model, optimizer):
        for _ in range(28):
            x, y = _batch()
            loss = F.cross_entropy(model(x), y)
            _update(optimizer, loss)
            schedule.step()
    return loss.item()


def pruning_with_fake_quantisation(around):
    """kind: weights
    Masked weights derive from registered ones, and rounding passes its gradient straight on."""
    torch.manual_seed(29)
    model = _mlp(6, 3)
    optimizer = _adam(model)
    with around(model, optimizer):
        for step in range(23):
            if step in (4, 12):
                prune.l1_unstructured(model[0], "weight", 0.3)
            x, y = _batch()
            h = model[:2](x)
            loss = F.cross_entropy(model[2](h + ((h * 8).round() / 8 - h).detach()), y)
            _update(optimizer, loss)
    return loss.item()


def siamese_with_online_probe(around):
    """kind: weights
    Targets and the probe's features are detached, yet every weight has a loss of its own."""
    torch.manual_seed(30)
    model = nn.ModuleDict({"enc": _mlp(6, 8), "predict": _mlp(8, 8), "probe": nn.Linear(8, 3)})
    optimizer = _adam(model)
    with around(model, optimizer):
        for _ in range(20):
            x, y = _batch()
            a, b = (model["enc"](x + 0.2 * torch.randn_like(x)) for _ in range(2))
            loss = -F.cosine_similarity(model["predict"](a), b.detach()).mean()
            loss = loss + F.cross_entropy(model["probe"](a.detach()), y)
            _update(optimizer, loss)
    return loss.item()


def gradual_unfreezing(around):
    """kind: weights
    The body joins the optimizer at the moment that it is unfrozen."""
    torch.manual_seed(31)
    model = nn.Sequential(_mlp(6, 8).requires_grad_(False), nn.ReLU(), nn.Linear(8, 3))
    optimizer = _adam(model[2])
    with around(model, optimizer):
        for step in range(36):
            if step == 15:
                model[0].requires_grad_(True)
                optimizer.add_param_group({"params": model[0].parameters(), "lr": 3e-4})
            x, y = _batch()
            loss = F.cross_entropy(model(x), y)
            _update(optimizer, loss)
    return loss.item()


def heads_trained_in_turn(around):
    """kind: weights
    Each batch belongs to one task, so each head gets a gradient on its own turns."""
    torch.manual_seed(32)
    model = nn.ModuleDict({"body": _mlp(6, 8), "heads": nn.ModuleList(_mlp(8, 3) for _ in "abc")})
    optimizer = _adam(model)
    with around(model, optimizer):
        for step in range(30):
            (x, y), task = _batch(), step // 5 % 3
            loss = F.cross_entropy(model["heads"][task](model["body"](x)), (y + task) % 3)
            _update(optimizer, loss)
    return loss.item()


def mixed_precision_accumulation(around):
    """kind: steps
    Gradients add up over eight scaled batches, and are clipped, applied and cleared."""
    torch.manual_seed(33)
    model = _mlp(6, 3, 0.1)
    optimizer, scaler = _adam(model), torch.amp.GradScaler("cpu")
    with around(model, optimizer):
        for step in range(1, 41):
            x, y = _batch(4)
            with torch.autocast("cpu", torch.bfloat16):
                loss = F.cross_entropy(model(x), y) / 8
            scaler.scale(loss).backward()
            if step % 8 == 0:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 1)
                scaler.step(optimizer)
                scaler.update()
                model.zero_grad(set_to_none=False)
    return loss.item()


def physics_network_with_lbfgs(around):
    """kind: steps
    The closure clears and recomputes the gradients several times within each step."""
    torch.manual_seed(34)
    model = _mlp(1, 1)
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")
    t = torch.linspace(0, 1, 12)[:, None].requires_grad_()

    def closure():
        optimizer.zero_grad()
        u = model(t)
        (rate,) = torch.autograd.grad(u, t, torch.ones_like(u), create_graph=True)
        loss = (rate + u).square().mean() + (u[0, 0] - 1) ** 2
        loss.backward()
        return loss

    with around(model, optimizer):
        for _ in range(6):
            loss = optimizer.step(closure)
    return loss.item()


def sharpness_aware_steps(around):
    """kind: steps
    The first gradient only finds a perturbation; the second is the one that is applied."""
    torch.manual_seed(35)
    model = _mlp(6, 3)
    weights = list(model.parameters())
    optimizer = torch.optim.SGD(weights, 0.1, momentum=0.9)
    with around(model, optimizer):
        for _ in range(14):
            x, y = _batch()
            F.cross_entropy(model(x), y).backward()
            norm = torch.stack([p.grad.norm() for p in weights]).norm()
            saved = [p.detach().clone() for p in weights]
            for p in weights:
                p.data.add_(0.05 * p.grad / norm)
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            for p, old in zip(weights, saved, strict=True):
                p.data.copy_(old)
            optimizer.step()
            optimizer.zero_grad()
    return loss.item()


def projected_task_gradients(around):
    """kind: steps
    Each step assigns fresh gradients, so there is neither a backward call nor any to clear."""
    torch.manual_seed(36)
    model = _mlp(6, 4)
    weights, optimizer = list(model.parameters()), _adam(model)
    with around(model, optimizer):
        for _ in range(18):
            x, y = _batch()
            out = model(x)
            losses = F.cross_entropy(out[:, :3], y), F.mse_loss(out[:, 3], x[:, 5])
            grads = [torch.autograd.grad(term, weights, retain_graph=True) for term in losses]
            for p, a, b in zip(weights, *grads, strict=True):
                p.grad = a + b - (a * b).sum().clamp(max=0) / (b.square().sum() + 1e-12) * b
            optimizer.step()
    return sum(losses).item()


def actor_with_delayed_updates(around):
    """kind: steps
    The actor waits for the critic, and what its loss leaves in the critic is cleared unused."""
    torch.manual_seed(37)
    actor, critic = _mlp(4, 2), _mlp(6, 1)
    optimizers = [_adam(actor), _adam(critic)]
    with around(nn.ModuleDict({"actor": actor, "critic": critic}), optimizers):
        for step in range(32):
            state = torch.randn(16, 4)
            with torch.no_grad():
                action = actor(state).tanh() + 0.2 * torch.randn(16, 2)
            reward = -(action - state[:, :2]).square().sum(1, keepdim=True)
            loss = F.mse_loss(critic(torch.cat([state, action], 1)), reward)
            _update(optimizers[1], loss)
            if step >= 8 and step % 2:
                _update(optimizers[0], -critic(torch.cat([state, actor(state).tanh()], 1)).mean())
    return loss.item()


def fine_tuning_with_fixed_statistics(around):
    """kind: mode
    Only the batch norms are in eval mode, for a small batch; dropout is on while training."""
    torch.manual_seed(38)
    model = nn.Sequential(_block(3, 4), nn.Flatten(), _mlp(64, 2, 0.2))
    optimizer = _adam(model)
    with around(model, optimizer):
        for _ in range(3):
            model.train()
            model[0][1].eval()
            for _ in range(5):
                _update(optimizer, F.cross_entropy(model(torch.rand(2, 3, 4, 4)), torch.arange(2)))
            model.eval()
            with torch.inference_mode():
                loss = F.cross_entropy(model(torch.rand(2, 3, 4, 4)), torch.arange(2))
    return loss.item()


def weight_averaging_with_new_statistics(around):
    """kind: mode
    The averaged model runs in train mode only to renew its statistics, then is validated."""
    torch.manual_seed(39)
    model = nn.Sequential(nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8), _mlp(8, 3))
    averaged, optimizer = torch.optim.swa_utils.AveragedModel(model), _adam(model)
    data = [_batch() for _ in range(6)]
    with around(nn.ModuleDict({"live": model, "averaged": averaged}), optimizer):
        for x, y in data * 3:
            _update(optimizer, F.cross_entropy(model(x), y))
            averaged.update_parameters(model)
        torch.optim.swa_utils.update_bn(data, averaged)
        x, y = _batch()
        with torch.no_grad():
            loss = F.cross_entropy(averaged.eval()(x), y)
    return loss.item()


def diffusion_with_self_conditioning(around):
    """kind: mode
    The pass without gradients is part of the training step and feeds the second pass."""
    torch.manual_seed(40)
    model = _mlp(8, 4, 0.1)
    optimizer = _adam(model)
    with around(model, optimizer):
        for step in range(20):
            x = torch.randn(12, 4)
            noisy, draft = x + torch.randn_like(x), torch.zeros_like(x)
            if step % 2:
                with torch.no_grad():
                    draft = model(torch.cat([noisy, draft], 1))
            loss = F.mse_loss(model(torch.cat([noisy, draft], 1)), x)
            _update(optimizer, loss)
    return loss.item()


def soft_prompt_for_frozen_encoder(around):
    """kind: mode
    The encoder is frozen and in eval mode; the prompt is all that learns."""
    torch.manual_seed(41)
    model = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).requires_grad_(False).eval()
    prompt = nn.Parameter(torch.randn(1, 2, 8))
    optimizer = torch.optim.Adam([prompt], 0.02)
    with around(model, optimizer):
        for _ in range(12):
            x = torch.randn(6, 5, 8)
            out = model(torch.cat([prompt.expand(6, -1, -1), x], 1))
            loss = F.cross_entropy(out[:, 0, :3], x.mean(1)[:, :3].argmax(1))
            _update(optimizer, loss)
    return loss.item()


def active_learning_with_sampled_dropout(around):
    """kind: mode
    Dropout alone is switched on to rank the pool by uncertainty, and is off for validation."""
    torch.manual_seed(42)
    model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), _mlp(8, 3, 0.3))
    optimizer, (x, y), (held, answers) = _adam(model), _batch(60), _batch()
    chosen = torch.arange(60) < 10
    with around(model, optimizer):
        for _ in range(3):
            model.train()
            for _ in range(6):
                _update(optimizer, F.cross_entropy(model(x[chosen]), y[chosen]))
            model.eval()
            with torch.no_grad():
                loss = F.cross_entropy(model(held), answers)
                model[2][2].train()
                doubt = torch.stack([model(x).softmax(1) for _ in range(5)]).var(0).sum(1)
            chosen[doubt.masked_fill(chosen, -1).topk(5).indices] = True
    return loss.item()
