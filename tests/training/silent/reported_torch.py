"""Small PyTorch programs with silent faults, most of them after public reports.

name(True, around) runs the faulty program, and name(False, around) the corrected one.
around(model, optimizer) is entered around the training. Each returns its last loss.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def _mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 16), nn.ReLU(), nn.Linear(16, outputs))


def _classes(steps, batch=16):
    """Batches of 8 features, with labels of 4 classes."""
    x = torch.randn(steps, batch, 8)
    return list(zip(x, x[..., :4].argmax(-1), strict=True))


def _values(steps, batch=16):
    """Batches of 8 features, with one real target for each sample."""
    x = torch.randn(steps, batch, 8)
    return list(zip(x, x[..., 0] - 2 * x[..., 1], strict=True))


def _update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def activity_classifier_ends_in_softmax(bug, around):
    """check: logits
    after: https://github.com/jindongwang/Deep-learning-activity-recognition/issues/10
    The model returns probabilities, and the loss module takes their softmax again.
    """

    class Activity(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv1d(6, 8, 3)
            self.head = nn.Linear(8, 4)

        def forward(self, signal):
            scores = self.head(self.conv(signal).relu().mean(-1))
            return F.softmax(scores, dim=1) if bug else scores

    torch.manual_seed(0)
    x = torch.randn(100, 6, 20)
    loader = DataLoader(TensorDataset(x, x[:, :4].mean(-1).argmax(1)), 16, shuffle=True)
    model, criterion = Activity(), nn.CrossEntropyLoss()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    with around(model, optimizer):
        for _ in range(3):
            for signal, label in loader:
                loss = criterion(model(signal), label)
                _update(optimizer, loss)
    return loss.item()


def sigmoid_mask_resized_for_logit_loss(bug, around):
    """check: logits
    after: https://github.com/hustvl/YOLOP/issues/117
    A mask head ends in a sigmoid, and its enlarged, flattened output goes to a loss on logits.
    """
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 6, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Conv2d(6, 1, 1),
        nn.Sigmoid() if bug else nn.Identity(),
    )
    criterion = nn.BCEWithLogitsLoss()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    with around(model, optimizer):
        for images in torch.randn(16, 4, 3, 12, 12):
            mask = (images[:, :1] > 0).float()
            full = F.interpolate(model(images), size=(12, 12), mode="bilinear")
            loss = criterion(full.view(-1), mask.view(-1))
            _update(optimizer, loss)
    return loss.item()


def frame_probabilities_averaged_for_cross_entropy(bug, around):
    """check: logits
    A clip's score is the mean of its frames' probabilities, and is then treated as logits.
    """

    class Clips(nn.Module):
        def __init__(self):
            super().__init__()
            self.frame = _mlp(8, 4)

        def forward(self, clips, labels):
            scores = self.frame(clips.flatten(0, 1))
            if bug:
                scores = scores.softmax(-1)
            return F.cross_entropy(scores.view(len(clips), -1, 4).mean(1), labels)

    torch.manual_seed(0)
    model = Clips()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    with around(model, optimizer):
        for clips in torch.randn(18, 6, 5, 8):
            loss = model(clips, clips.mean(1)[:, :4].argmax(1))
            _update(optimizer, loss)
    return loss.item()


def softmax_module_before_nll_loss(bug, around):
    """check: logits
    after: https://github.com/AnubhavGupta3377/Text-Classification-Models-Pytorch/issues/9
    A text classifier gives plain probabilities to NLLLoss, so the loss is below zero.
    """
    torch.manual_seed(0)
    last = nn.Softmax(dim=1) if bug else nn.LogSoftmax(dim=1)
    model = nn.Sequential(nn.EmbeddingBag(30, 12), nn.Linear(12, 3), last)
    criterion = nn.NLLLoss()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    with around(model, optimizer):
        for tokens in torch.randint(30, (20, 10, 7)):
            loss = criterion(model(tokens), tokens[:, 0] % 3)
            _update(optimizer, loss)
    return loss.item()


def raw_pixel_scores_in_nll_loss(bug, around):
    """check: logits
    after: https://github.com/pytorch/pytorch/pull/12703
    A convolution's raw scores go to nll_loss with no log-softmax between them.
    """
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 5, 3, padding=1), nn.Tanh(), nn.Conv2d(5, 3, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with around(model, optimizer):
        for images in torch.randn(14, 4, 3, 6, 6):
            scores = model(images)
            loss = F.nll_loss(scores if bug else scores.log_softmax(1), images.argmax(1))
            _update(optimizer, loss)
    return loss.item()


def student_probabilities_in_kl_div(bug, around):
    """check: logits
    after: https://github.com/microsoft/ProDA/issues/43
    The distillation term gets the student's probabilities instead of their logarithms.
    """
    torch.manual_seed(0)
    model, teacher = _mlp(8, 4), _mlp(8, 4).eval().requires_grad_(False)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    normalize = F.softmax if bug else F.log_softmax
    with around(model, optimizer):
        for x, y in _classes(20):
            with torch.no_grad():
                wanted = F.softmax(teacher(x) / 2, dim=1)
            scores = model(x)
            gap = F.kl_div(normalize(scores / 2, dim=1), wanted, reduction="none")
            loss = F.cross_entropy(scores, y) + 4 * gap.sum(1).mean()
            _update(optimizer, loss)
    return loss.item()


def attention_softmax_over_one_score(bug, around):
    """check: logits
    after: https://github.com/DEEP-PolyU/KEQA_WSDM19/issues/2
    Attention is normalized over an axis of size one, so every position has the weight 1.
    """

    class Pooled(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = nn.GRU(5, 8, batch_first=True)
            self.score = nn.Linear(8, 1, bias=False)
            self.head = nn.Linear(8, 2)

        def forward(self, x):
            states, _ = self.rnn(x)
            weights = torch.softmax(self.score(states), dim=-1 if bug else 1)
            return self.head((weights * states).sum(1))

    torch.manual_seed(0)
    model = Pooled()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    with around(model, optimizer):
        for x in torch.randn(16, 10, 6, 5):
            loss = F.cross_entropy(model(x), (x[:, 2, 0] > 0).long())
            _update(optimizer, loss)
    return loss.item()


def batch_with_every_label_ignored(bug, around):
    """check: labels
    after: https://github.com/nvidia-cosmos/cosmos-rl/pull/155
    Truncation leaves one batch with only prompt tokens, and the mean over no labels is NaN.
    """
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(20, 12), nn.Linear(12, 20))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    with around(model, optimizer):
        for step, tokens in enumerate(torch.randint(20, (24, 2, 13))):
            labels = tokens[:, 1:].clone()
            labels[:, : 9 if step == 13 else 3] = -100
            limit = 8 if bug else 12
            scores = model(tokens[:, :limit])
            loss = F.cross_entropy(scores.flatten(0, 1), labels[:, :limit].flatten())
            _update(optimizer, loss)
    return loss.item()


def binary_mask_left_at_255(bug, around):
    """check: labels
    after: https://github.com/MontaEllis/Pytorch-Medical-Segmentation/issues/8
    Masks keep the values 0 and 255 of their image files, and the binary loss goes negative.
    """
    torch.manual_seed(0)
    images = torch.randn(32, 1, 8, 8)
    stored = (images > 0.5).to(torch.uint8) * 255
    masks = stored.float() if bug else stored / 255
    model = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 1, 1))
    criterion = nn.BCEWithLogitsLoss()
    optimizer = torch.optim.RMSprop(model.parameters(), lr=0.01)
    with around(model, optimizer):
        for _ in range(2):
            for x, y in DataLoader(TensorDataset(images, masks), batch_size=4):
                loss = criterion(model(x), y)
                _update(optimizer, loss)
    return loss.item()


def mask_normalized_with_its_image(bug, around):
    """check: labels
    after: https://github.com/bigmb/Unet-Segmentation-Pytorch-Nest-of-Unets/issues/18
    The image's normalization is also applied to the mask, which moves its zeros to -1.
    """
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 1, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    with around(model, optimizer):
        for image in torch.rand(16, 4, 1, 8, 8):
            mask = (image > 0.6).float()
            if bug:
                mask = 2 * mask - 1
            scores = model(2 * image - 1)
            error = (scores.sigmoid() - mask).square().mean()
            loss = F.binary_cross_entropy_with_logits(scores, target=mask) + error
            _update(optimizer, loss)
    return loss.item()


def void_pixels_in_one_hot_loss(bug, around):
    """check: labels
    after: https://github.com/yiskw713/boundary_loss_for_remote_sensing/issues/6
    raises: RuntimeError
    Unlabelled pixels, marked 255, reach a hand-written loss that knows only two classes.
    """

    def overlap_loss(scores, labels):
        known = labels != 255
        wanted = F.one_hot(labels if bug else labels * known, 2).permute(0, 3, 1, 2)
        chance, wanted = scores.softmax(1) * known[:, None], wanted * known[:, None]
        return 1 - 2 * (chance * wanted).sum() / (chance + wanted).sum()

    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 2, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    with around(model, optimizer):
        for step, images in enumerate(torch.randn(16, 4, 3, 6, 6)):
            labels = (images[:, 0] > 0).long()
            if step >= 5:
                labels[0, 0] = 255
            loss = overlap_loss(model(images), labels)
            _update(optimizer, loss)
    return loss.item()


def classes_numbered_from_one(bug, around):
    """check: labels
    raises: IndexError
    Four classes are numbered 1 to 4, and the head has outputs 0 to 3.
    """
    torch.manual_seed(0)
    model, criterion = _mlp(8, 4), nn.CrossEntropyLoss(label_smoothing=0.1)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    data = [(x, y + 1) for x, y in _classes(16)]
    with around(model, optimizer):
        for x, grade in data:
            loss = criterion(model(x), grade if bug else grade - 1)
            _update(optimizer, loss)
    return loss.item()


def column_against_row_in_mse_module(bug, around):
    """check: broadcast
    after: https://github.com/pytorch/pytorch/issues/19699
    MSELoss compares each prediction of a column with every target of a flat batch.
    """
    torch.manual_seed(0)
    model, criterion = _mlp(8, 1), nn.MSELoss()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    with around(model, optimizer):
        for x, y in _values(20):
            loss = criterion(model(x), y if bug else y[:, None])
            _update(optimizer, loss)
    return loss.item()


def squared_error_by_hand_inside_model(bug, around):
    """check: broadcast
    after: https://github.com/pytorch/pytorch/issues/105739
    The model subtracts flat targets from a column and averages a square table of errors.
    """

    class Regressor(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = _mlp(8, 1)

        def forward(self, features, target):
            guess = self.net(features)
            if not bug:
                guess = guess.squeeze(-1)
            return {"guess": guess, "loss": (guess - target).pow(2).mean()}

    torch.manual_seed(0)
    model = Regressor()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    with around(model, optimizer):
        for x, y in _values(20, batch=12):
            loss = model(features=x, target=y)["loss"]
            _update(optimizer, loss)
    return loss.item()


def policy_ratio_times_column_of_advantages(bug, around):
    """check: broadcast
    after: https://github.com/RITCHIEHuang/DeepRL_Algorithms/issues/13
    Flat probability ratios are multiplied by a column of advantages, which pairs all with all.
    """
    torch.manual_seed(0)
    model = _mlp(8, 3)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
    with around(model, optimizer):
        for states in torch.randn(5, 24, 8):
            with torch.no_grad():
                old = torch.distributions.Categorical(logits=model(states))
                actions = old.sample()
                before = old.log_prob(actions)
            gain = states.gather(1, actions[:, None])
            if not bug:
                gain = gain.flatten()
            for _ in range(4):
                policy = torch.distributions.Categorical(logits=model(states))
                ratio = (policy.log_prob(actions) - before).exp()
                loss = -torch.minimum(ratio * gain, ratio.clamp(0.8, 1.2) * gain).mean()
                _update(optimizer, loss)
    return loss.item()


def depth_target_without_channel_axis(bug, around):
    """check: broadcast
    after: https://github.com/jiwei0921/CoNet/issues/3
    Depth maps [b 1 h w] meet targets [b h w], so each image is scored against the whole batch.
    """
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 6, 3, padding=1), nn.ReLU(), nn.Conv2d(6, 1, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    with around(model, optimizer):
        for images in torch.rand(16, 4, 3, 6, 10):
            loss = F.smooth_l1_loss(model(images), images.mean(1, keepdim=not bug))
            _update(optimizer, loss)
    return loss.item()


def sentence_longer_than_position_table(bug, around):
    """check: index
    after: https://github.com/bentrevett/pytorch-seq2seq/issues/89
    raises: IndexError
    A late batch has more tokens than the learned table has positions.
    """

    class Tagger(nn.Module):
        def __init__(self, positions):
            super().__init__()
            self.word = nn.Embedding(25, 8)
            self.place = nn.Embedding(positions, 8)
            self.head = nn.Linear(8, 3)

        def forward(self, tokens):
            return self.head(self.word(tokens) + self.place(torch.arange(tokens.shape[1])))

    torch.manual_seed(0)
    model = Tagger(10 if bug else 14)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    with around(model, optimizer):
        for step in range(20):
            tokens = torch.randint(25, (4, 14 if step == 15 else 6 + step % 4))
            loss = F.cross_entropy(model(tokens).transpose(1, 2), tokens % 3)
            _update(optimizer, loss)
    return loss.item()


def item_table_sized_by_largest_id(bug, around):
    """check: index
    raises: IndexError
    A table has as many rows as the largest item id, which is one too few.
    """

    class Ratings(nn.Module):
        def __init__(self, rows):
            super().__init__()
            self.users = nn.Embedding(10, 4)
            self.items = nn.Parameter(torch.randn(rows, 4))

        def forward(self, user, item):
            return (self.users(user) * F.embedding(item, self.items)).sum(1)

    torch.manual_seed(0)
    users, items = torch.randint(10, (16, 8)), torch.randint(15, (16, 8))
    items[6, 2] = 15
    model = Ratings(int(items.max()) + (0 if bug else 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    with around(model, optimizer):
        for user, item in zip(users, items, strict=True):
            loss = F.l1_loss(model(user, item), ((user + item) % 5).float())
            _update(optimizer, loss)
    return loss.item()


def heads_merged_without_transpose(bug, around):
    """check: layout
    after: https://github.com/jsbaan/transformer-from-scratch/pull/6
    Attention's result is reshaped with the heads still before the tokens, which mixes tokens.
    """

    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv = nn.Linear(12, 36, bias=False)
            self.out = nn.Linear(12, 12)

        def forward(self, x):
            batch, length, width = x.shape
            q, k, v = self.qkv(x).view(batch, length, 3, 3, 4).permute(2, 0, 3, 1, 4)
            mixed = (q @ k.transpose(-1, -2) / 2).softmax(-1) @ v
            if not bug:
                mixed = mixed.transpose(1, 2)
            return x + self.out(mixed.reshape(batch, length, width))

    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(20, 12), Attention(), nn.Linear(12, 20))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    with around(model, optimizer):
        for tokens in torch.randint(20, (16, 5, 7)):
            loss = F.cross_entropy(model(tokens).view(-1, 20), tokens.flip(1).view(-1))
            _update(optimizer, loss)
    return loss.item()


def heads_split_by_view_alone(bug, around):
    """check: layout
    after: https://github.com/reczoo/FuxiCTR/issues/30
    Heads are folded into the batch and back by views alone, so a head sees parts of fields.
    """

    class Fields(nn.Module):
        def __init__(self):
            super().__init__()
            self.projections = nn.ModuleList(nn.Linear(5, 8, bias=False) for _ in range(3))
            self.head = nn.Linear(8, 1)

        def forward(self, x):
            batch, fields, _ = x.shape
            parts = [projection(x) for projection in self.projections]
            if not bug:
                parts = [part.view(batch, fields, 2, 4).transpose(1, 2) for part in parts]
            q, k, v = (part.reshape(batch * 2, fields, 4) for part in parts)
            mixed = torch.bmm(F.softmax(torch.bmm(q, k.mT) / 2, dim=2), v)
            if not bug:
                mixed = mixed.view(batch, 2, fields, 4).transpose(1, 2)
            return self.head(mixed.reshape(batch, fields, 8)).sum((1, 2))

    torch.manual_seed(0)
    model = Fields()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    with around(model, optimizer):
        for x in torch.randn(16, 10, 6, 5):
            loss = F.binary_cross_entropy_with_logits(model(x), (x[:, 0, 0] > 0).float())
            _update(optimizer, loss)
    return loss.item()


def pixel_rows_viewed_as_feature_map(bug, around):
    """check: layout
    after: https://github.com/yihong-97/Source-free-IAPC/pull/6
    Rows of per-pixel features [b hw c] are viewed as [b c h w] with no permutation.
    """

    class Segmenter(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Conv2d(3, 8, 3, padding=1)
            self.mix = nn.Linear(8, 5)
            self.head = nn.Conv2d(5, 3, 1)

        def forward(self, images):
            batch, _, height, width = images.shape
            rows = self.mix(self.stem(images).relu().flatten(2).transpose(1, 2))
            if not bug:
                rows = rows.transpose(1, 2)
            return self.head(rows.reshape(batch, 5, height, width))

    torch.manual_seed(0)
    model = Segmenter()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    with around(model, optimizer):
        for images in torch.randn(16, 4, 3, 6, 7):
            loss = F.cross_entropy(model(images), images.argmax(1))
            _update(optimizer, loss)
    return loss.item()


def photos_viewed_as_channels_first_in_loop(bug, around):
    """check: layout
    The training loop turns channels-last photos into channels-first ones with a view.
    """
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 6, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 3)
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    tints = torch.rand(16, 8, 1, 1, 3)
    photos = 0.8 * tints + 0.2 * torch.rand(16, 8, 10, 10, 3)
    with around(model, optimizer):
        for x, tint in zip(photos, tints, strict=True):
            x = x.view(-1, 3, 10, 10) if bug else x.permute(0, 3, 1, 2)
            loss = F.cross_entropy(model(x), tint.flatten(1).argmax(1))
            _update(optimizer, loss)
    return loss.item()


def pixels_divided_by_loader_and_model(bug, around):
    """check: scale
    after: https://github.com/pkmital/pycadl/pull/5
    The data is brought into 0 to 1, and the model divides it by 255 once more.
    """

    class Viewer(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(3, 4, 3)
            self.head = nn.Linear(4, 3)

        def forward(self, pixels):
            return self.head(self.conv(pixels.float() / 255.0).relu().mean((2, 3)))

    torch.manual_seed(0)
    labels = torch.arange(128) % 3
    pixels = torch.randint(128, (128, 3, 8, 8)) + 127 * F.one_hot(labels)[..., None, None]
    data = TensorDataset(pixels / 255 if bug else pixels.to(torch.uint8), labels)
    model = Viewer()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    with around(model, optimizer):
        for x, y in DataLoader(data, batch_size=8):
            loss = F.cross_entropy(model(x), y)
            _update(optimizer, loss)
    return loss.item()


def gate_converted_after_becoming_parameter(bug, around):
    """check: weights
    after: https://github.com/davidmrau/mixture-of-experts/issues/12
    Calling .to() on the gate's parameter leaves a plain tensor that the model does not list.
    """

    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = nn.ModuleList(nn.Linear(8, 4) for _ in range(3))
            start = 0.1 * torch.randn(8, 3, dtype=torch.float64)
            if bug:
                self.gate = nn.Parameter(start).to(torch.float32)
            else:
                self.gate = nn.Parameter(start.to(torch.float32))

        def forward(self, x):
            answers = torch.stack([expert(x) for expert in self.experts], dim=2)
            return (answers * (x @ self.gate).softmax(1)[:, None]).sum(2)

    torch.manual_seed(0)
    model = Experts()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    with around(model, optimizer):
        for x, y in _classes(20):
            loss = F.cross_entropy(model(x), y)
            _update(optimizer, loss)
    return loss.item()


def projection_built_in_forward(bug, around):
    """check: weights
    after: https://github.com/graykode/nlp-tutorial/issues/29
    A linear layer is made anew in each forward pass, so it is random at every step.
    """

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.expand = nn.Linear(8, 16)
            if not bug:
                self.project = nn.Linear(16, 8)

        def forward(self, x):
            project = nn.Linear(16, 8) if bug else self.project
            return x + project(F.gelu(self.expand(x)))

    torch.manual_seed(0)
    model = nn.Sequential(Block(), nn.Linear(8, 4))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    with around(model, optimizer):
        for x, y in _classes(20):
            loss = F.cross_entropy(model(x), y)
            _update(optimizer, loss)
    return loss.item()


def head_missing_from_parameter_groups(bug, around):
    """check: weights
    after: https://github.com/zjunlp/HVPNeT/issues/5
    The head's parameter group never reaches the optimizer, though the head gets gradients.
    """
    torch.manual_seed(0)
    model = nn.Sequential(_mlp(8, 12), nn.Tanh(), nn.Linear(12, 4))
    groups = [{"params": model[0].parameters(), "lr": 0.005}]
    if not bug:
        groups.append({"params": model[2].parameters(), "lr": 0.05})
    optimizer = torch.optim.AdamW(groups)
    with around(model, optimizer):
        for x, y in _classes(20):
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
            model.zero_grad()
    return loss.item()


def optimizer_holds_layers_from_before_pruning(bug, around):
    """check: weights
    after: https://github.com/microsoft/nni/issues/4521
    Smaller layers replace the originals after the optimizer is made, so steps change nothing.
    raises: under watch, since the fault is certain
    """
    torch.manual_seed(0)
    model = _mlp(8, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model[0], model[2] = nn.Linear(8, 10), nn.Linear(10, 4)
    if not bug:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with around(model, optimizer):
        for x, y in _classes(20):
            loss = F.cross_entropy(model(x), y)
            _update(optimizer, loss)
    return loss.item()


def second_loss_added_as_a_number(bug, around):
    """check: weights
    after: https://github.com/guopengf/FL-MRCM/issues/10
    One term becomes a Python number before it joins the loss, which cuts off its branch.
    """

    class TwoTasks(nn.Module):
        def __init__(self):
            super().__init__()
            self.trunk = nn.Linear(8, 16)
            self.classify = nn.Linear(16, 4)
            self.rebuild = nn.Linear(16, 8)

        def forward(self, x):
            hidden = self.trunk(x).relu()
            return self.classify(hidden), self.rebuild(hidden)

    torch.manual_seed(0)
    model = TwoTasks()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    with around(model, optimizer):
        for x, y in _classes(24):
            scores, rebuilt = model(x)
            extra = F.l1_loss(rebuilt, x)
            loss = F.cross_entropy(scores, y) + 0.5 * (extra.item() if bug else extra)
            _update(optimizer, loss)
    return loss.item()


def norm_weights_stuck_in_bfloat16(bug, around):
    """check: weights
    after: https://github.com/vllm-project/speculators/pull/765
    With weights kept in bfloat16, each update to the norm's scale rounds away and it stays 1.
    """
    torch.manual_seed(0)
    dtype = torch.bfloat16 if bug else torch.float32
    model = nn.Sequential(nn.Linear(8, 16), nn.RMSNorm(16), nn.GELU(), nn.Linear(16, 4)).to(dtype)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-4)
    with around(model, optimizer):
        for x, y in _classes(36):
            loss = F.cross_entropy(model(x.to(dtype)).float(), y)
            _update(optimizer, loss)
    return loss.item()


def gradients_never_cleared_under_clipping(bug, around):
    """check: steps
    after: https://github.com/wenet-e2e/wekws/issues/72
    The loop clips and steps but never clears, so each step also carries the earlier gradients.
    """
    torch.manual_seed(0)
    model = _mlp(8, 4)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    with around(model, optimizer):
        for x, y in _classes(24):
            loss = F.cross_entropy(model(x), y)
            if not bug:
                optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
    return loss.item()


def mixed_precision_branch_never_clears(bug, around):
    """check: steps
    after: https://github.com/facebookresearch/nwm/issues/16
    The step that runs under autocast with a gradient scaler has no call to zero_grad.
    """
    torch.manual_seed(0)
    model = _mlp(8, 1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scaler = torch.amp.GradScaler("cpu", enabled=False)  # bfloat16 needs no scaling
    with around(model, optimizer):
        for x, y in _values(20):
            with torch.autocast("cpu", dtype=torch.bfloat16):
                loss = F.mse_loss(model(x).squeeze(1), y)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            if not bug:
                optimizer.zero_grad()
    return loss.item()


def accumulation_cleared_at_each_micro_batch(bug, around):
    """check: steps
    after: https://github.com/bytetriper/RAE/issues/67
    Gradients are cleared for every micro-batch, so only the last of three reaches the step.
    """
    torch.manual_seed(0)
    model = _mlp(8, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    with around(model, optimizer):
        for index, (x, y) in enumerate(_classes(39, batch=6)):
            if bug or index % 3 == 0:
                optimizer.zero_grad(set_to_none=True)
            loss = F.cross_entropy(model(x), y) / 3
            loss.backward()
            if index % 3 == 2:
                optimizer.step()
    return loss.item()


def cleared_between_backward_and_step(bug, around):
    """check: steps
    The gradients are set to zero after the backward pass and before the step.
    """
    torch.manual_seed(0)
    model = _mlp(8, 1)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    with around(model, optimizer):
        for x, y in _values(20):
            loss = F.huber_loss(model(x)[:, 0], y)
            loss.backward()
            if bug:
                model.zero_grad(set_to_none=False)
            optimizer.step()
            if not bug:
                model.zero_grad(set_to_none=False)
    return loss.item()


def trainer_never_steps(bug, around):
    """check: steps
    after: https://github.com/microsoft/nni/pull/3339
    The loop computes losses and gradients, but never asks the optimizer for a step.
    """
    torch.manual_seed(0)
    model, criterion = _mlp(8, 4), nn.CrossEntropyLoss()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with around(model, optimizer):
        for x, y in _classes(30):
            optimizer.zero_grad()
            loss = criterion(model(x), y)
            loss.backward()
            if not bug:
                optimizer.step()
    return loss.item()


def discriminator_optimizer_never_steps(bug, around):
    """check: steps
    after: https://github.com/zhaoyuzhi/deepfillv2/issues/6
    Of two optimizers in adversarial training, only the generator's takes steps.
    """
    torch.manual_seed(0)
    model = nn.ModuleDict({"generator": _mlp(4, 6), "critic": _mlp(6, 1)})
    generating = torch.optim.Adam(model.generator.parameters(), lr=0.01)
    judging = torch.optim.Adam(model.critic.parameters(), lr=0.01)
    with around(model, judging):
        for real in 2 + torch.randn(24, 16, 6):
            fake = model.generator(torch.randn(16, 4))
            judging.zero_grad()
            missed = F.softplus(-model.critic(real)) + F.softplus(model.critic(fake.detach()))
            missed.mean().backward()
            if not bug:
                judging.step()
            loss = F.softplus(-model.critic(fake)).mean()
            _update(generating, loss)
    return loss.item()


def left_in_eval_mode_after_validation(bug, around):
    """check: mode
    after: https://github.com/ThilinaRajapakse/simpletransformers/issues/941
    Validation switches to eval mode, and the later epochs train there with dropout off.
    """
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 4))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    train, held_out = _classes(10), _classes(2)
    with around(model, optimizer):
        for epoch in range(3):
            if epoch == 0 or not bug:
                model.train()
            for x, y in train:
                _update(optimizer, F.cross_entropy(model(x), y))
            model.eval()
            with torch.no_grad():
                loss = sum(F.cross_entropy(model(x), y) for x, y in held_out) / 2
    return loss.item()


def batch_norm_validated_in_train_mode(bug, around):
    """check: mode
    after: https://github.com/fxia22/pointnet.pytorch/pull/19
    Held-out point clouds are scored in train mode, with and into the batch norm's statistics.
    """
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv1d(3, 8, 1),
        nn.BatchNorm1d(8),
        nn.ReLU(),
        nn.AdaptiveMaxPool1d(1),
        nn.Flatten(),
        nn.Linear(8, 3),
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    data = [(x, x.amax(2).argmax(1)) for x in torch.randn(11, 6, 3, 20)]
    with around(model, optimizer):
        for _ in range(3):
            model.train()
            for x, y in data[:8]:
                _update(optimizer, F.cross_entropy(model(x), y))
            if not bug:
                model.eval()
            with torch.inference_mode():
                losses = [F.cross_entropy(model(x), y).item() for x, y in data[8:]]
    return losses[-1]


def functional_dropout_ignores_eval(bug, around):
    """check: mode
    after: https://github.com/rixwew/pytorch-fm/issues/21
    F.dropout is not told the module's mode, so it also drops units during validation.
    """

    class Clicks(nn.Module):
        def __init__(self):
            super().__init__()
            self.hidden = nn.Linear(8, 16)
            self.head = nn.Linear(16, 4)

        def forward(self, x):
            x = self.hidden(x).relu()
            return self.head(F.dropout(x, 0.3) if bug else F.dropout(x, 0.3, self.training))

    torch.manual_seed(0)
    model = Clicks()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    train, held_out = _classes(9), _classes(2)
    with around(model, optimizer):
        for _ in range(2):
            model.train()
            for x, y in train:
                _update(optimizer, F.cross_entropy(model(x), y))
            model.eval()
            with torch.no_grad():
                losses = [F.cross_entropy(model(x), y).item() for x, y in held_out]
    return losses[-1]


def fused_attention_drops_in_eval(bug, around):
    """check: mode
    after: https://github.com/huggingface/pytorch-image-models/pull/1978
    Fused attention is given its dropout rate in both modes, so evaluation is random.
    """

    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv = nn.Linear(8, 24, bias=False)
            self.head = nn.Linear(8, 2)

        def forward(self, x):
            q, k, v = self.qkv(x).unflatten(2, (3, 2, 4)).permute(2, 0, 3, 1, 4)
            rate = 0.2 if bug or self.training else 0.0
            mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=rate)
            return self.head(mixed.transpose(1, 2).flatten(2).mean(1))

    torch.manual_seed(0)
    model = Attention()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    data = [(x, (x[..., 0].mean(1) > 0).long()) for x in torch.randn(22, 6, 5, 8)]
    with around(model, optimizer):
        for x, y in data[:20]:
            _update(optimizer, F.cross_entropy(model(x), y))
        model.eval()
        with torch.no_grad():
            losses = [F.cross_entropy(model(x), y).item() for x, y in data[20:]]
    return losses[-1]


def dropout_validated_under_no_grad_alone(bug, around):
    """check: mode
    after: https://github.com/nshaud/DeepHyperX/issues/51
    Validation turns gradients off but leaves the model in train mode, with its dropout on.
    """
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Dropout(0.5), nn.Linear(16, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    train, held_out = _classes(10), _classes(4)

    @torch.no_grad()
    def accuracy():
        return sum((model(x).argmax(1) == y).float().mean().item() for x, y in held_out) / 4

    with around(model, optimizer):
        for _ in range(3):
            model.train()
            for x, y in train:
                loss = F.cross_entropy(model(x), y)
                _update(optimizer, loss)
            if not bug:
                model.eval()
            accuracy()
    return loss.item()


def second_task_unlabelled_in_a_batch(bug, around):
    """check: labels
    after: https://github.com/pytorch/pytorch/issues/70348
    Some batches have no label for one of two tasks, and that task's mean loss is NaN.
    """
    torch.manual_seed(0)
    model, criterion = _mlp(8, 6), nn.CrossEntropyLoss(ignore_index=-1)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    with around(model, optimizer):
        for step, (x, shape) in enumerate(_classes(21)):
            colour = (x[:, 5] > 0).long()
            colour[0 if step % 7 == 6 else 4 :] = -1
            shapes, colours = model(x).split([4, 2], dim=1)
            loss = criterion(shapes, shape)
            if bug or (colour >= 0).any():
                loss = loss + criterion(colours, colour)
            _update(optimizer, loss)
    return loss.item()


def encoder_cut_off_by_copying_its_output(bug, around):
    """check: weights
    The encoder's output passes through NumPy on its way to the head, so the encoder never learns.
    """

    class Pipeline(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = _mlp(8, 6)
            self.head = nn.Linear(6, 4)

        def forward(self, x):
            code = self.encoder(x)
            code = torch.tensor(code.detach().numpy().clip(-3, 3)) if bug else code.clamp(-3, 3)
            return self.head(code)

    torch.manual_seed(0)
    model = Pipeline()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    with around(model, optimizer):
        for x, y in _classes(24):
            loss = F.cross_entropy(model(x), y)
            _update(optimizer, loss)
    return loss.item()


def unit_frames_for_a_scaling_layer(bug, around):
    """check: scale
    Frames that are already in 0 to 1 enter a first layer that multiplies them by 1/255.
    """

    class Scale(nn.Module):
        def forward(self, frames):
            return frames * (1 / 255)

    torch.manual_seed(0)
    model = nn.Sequential(Scale(), nn.Conv2d(4, 4, 4, 2), nn.ReLU(), nn.Flatten(), nn.Linear(36, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005)
    with around(model, optimizer):
        for frames in torch.randint(256, (16, 8, 4, 8, 8)).float():
            unit = frames / 255
            loss = F.smooth_l1_loss(model(unit if bug else frames), unit[:, 0, 0, :1])
            _update(optimizer, loss)
    return loss.item()
