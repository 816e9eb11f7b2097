"""What the parser takes as the same, and what it refuses."""

import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensor_contracts as tc

SAME = [
    ("float32[b 2*d]", "  F32 [ b, 2 * d, ] "),
    ("float32[b c]", "FLOAT32[b\tc]\n"),
    ("bfloat16|float16[...]", "half | bf16[…]"),
    ("int64[_ _ _]", "long[_, None, -1]"),
    ("torch.float32|float16[]", "torch.float|torch.half[]"),
    ("[h*d]", "[(h d)]"),
    ("[b-1]", "[b - 1]"),
    ("[b _]", "[b -1]"),
    ("[2*rest]", "[2 * rest]"),
    ("[2, *rest]", "[2 *rest]"),
    ("[*#s]", "[#*s]"),
    ("[3]", "[rows=3]"),
    ("[n*n]", "[n**2]"),
    ("[b] @cuda:1 finite in [0, 1]", "[b] @CUDA : 1, Finite and IN[0 1]"),
    ("[b] in [-1, 1]", "[b] in [−1 1]"),
    ("[b] in [-2, -1]", "[b] in [-2 -1]"),
    ("[b t] sums to 1 over t", "[b t] Sums To 1 over 1"),
    ("[... t] sums to 1 over t", "[... t] sums to 1 over -1"),
    ("[b] | None", "[b]|none"),
    ("[{xs[0].shape[-1]}]", "[{ xs[0].shape[ -1 ] }]"),
]


@pytest.mark.parametrize(("clean", "typed"), SAME)
def test_spelling_does_not_matter(clean, typed):
    assert tc.Spec(typed) == tc.Spec(clean)
    assert hash(tc.Spec(typed)) == hash(tc.Spec(clean))


@pytest.mark.parametrize(
    ("one", "other"),
    [("[b]", "[B]"), ("float[]", "torch.float[]"), ("[b -1]", "[b-1]"), ("[2 *n]", "[2*n]")],
)
def test_these_differ(one, other):
    assert tc.Spec(one) != tc.Spec(other)


# The spec, with ^ before the place of the caret; what the message says.
MALFORMED = [
    ("^flaot32[b]", "Did you mean float32?"),
    ("^i8[b]", "int8 or int64"),
    ("^pytorch.float32[b]", "Did you mean torch?"),
    ("float32^", "Did you mean float32[...]?"),
    ("^Optional[float[b]]", "Join alternatives with |"),
    ("^b c", "Did you mean [b c]?"),
    ("float^(b, c)", "Did you mean float[b, c]?"),
    ("^", "square brackets"),
    ("float[b c^", "Expected ]"),
    ("[... b ^*#rest]", "one ... or *#name"),
    ("[2^d]", "Did you mean 2*d?"),
    ("[h^/2]", "Did you mean //?"),
    ("[h//^0]", "divides by zero"),
    ("[^2.5]", "whole number"),
    ("[b ^-2]", "not negative"),
    ("[b ^? 3]", "Write _"),
    ("[self.dim^]", "Did you mean {self.dim}?"),
    ("[{x.size^(0)}]", ".shape[0]"),
    ("[b] ^cuda", "Did you mean @cuda?"),
    ("[b] @^cdua:0", "Did you mean cuda?"),
    ("[b] ^finit", "Did you mean finite?"),
    ("[b] in ^[1, 0]", "No value lies"),
    ("[b] in ^{0, 1}", "in 0 or 1"),
    ("[b] in [0^]", "two bounds"),
    ("[b t] sums to 1 over ^k", "No single axis"),
    ("[n n] sums to 1 over ^n", "Several axes"),
    ("[b] sums to 1 over ^2", "no axis 2"),
    ("[b]^'); import os #", "Unexpected"),
    ("[{__import__^('os')}]", "calls nothing"),
]


@pytest.mark.parametrize(("marked", "says"), MALFORMED)
def test_malformed_spec_gets_a_caret(marked, says):
    text = marked.replace("^", "")
    with pytest.raises(tc.SpecError) as caught:
        tc.contract(text)
    problem, line, caret = str(caught.value).split("\n")
    assert says in problem
    assert line == "    " + text
    assert caret == "    " + " " * marked.index("^") + "^"


def nested(depth):
    spec = "[]"
    for _ in range(depth):
        spec = [spec]
    return spec


@pytest.mark.parametrize(
    ("at_the_limit", "past_it", "says"),
    [
        ("[b]" + " " * 1997, "[" + "b " * 10**6 + "]", "2,000 characters"),
        ("[" + "1 " * 64 + "]", "[" + "1 " * 65 + "]", "64 axes"),
        ("[" + "(" * 32 + "b" + ")" * 32 + "]", "[" + "(" * 33 + "b" + ")" * 33 + "]", "32 deep"),
        ("[" + "1+" * 100 + "1]", "[" + "1+" * 900 + "1]", "100 operators"),
        ("[n**4]", "[" + "(" * 30 + "n" + "**4)" * 30 + "]", "100 operators"),
        (nested(32), nested(33), "32 deep"),
    ],
    ids=range(6),
)
def test_limits(at_the_limit, past_it, says):
    tc.Spec(at_the_limit)
    with pytest.raises(tc.SpecError, match=says):
        tc.Spec(past_it)


def test_spec_that_contains_itself_is_refused():
    spec = []
    spec.append(spec)
    with pytest.raises(tc.SpecError, match="32 deep"):
        tc.Spec(spec)


@pytest.mark.parametrize("spec", [3, float, b"[b]", {"[b]"}, ("[b]", 3)])
def test_what_is_no_spec_is_refused(spec):
    with pytest.raises(tc.SpecError, match="A spec is a string"):
        tc.Spec(spec)


PIECES = [
    "[",
    "]",
    "(",
    ")",
    "{",
    "}",
    ",",
    "|",
    "@",
    "*",
    "#",
    "-",
    "+",
    "//",
    "%",
    "**",
    "?",
    "...",
    "_",
    ".",
    ":",
    "=",
    "'",
    '"',
    "b",
    "n",
    "0",
    "1",
    "3",
    "1.5",
    "1e999",
    "inf",
    "None",
    "float",
    "int64",
    "torch.",
    "x.dtype",
    "cuda",
    "finite",
    "in",
    "or",
    "sums",
    "to",
    "over",
    "min",
    "max",
    "len",
    "é",
    "²",
    "٣",
    "\\",
] + [" ", "\n"]
TEXTS = st.text(max_size=30) | st.lists(st.sampled_from(PIECES), max_size=14).map("".join)


@given(TEXTS, st.sampled_from(["{}", "[{}]", "[b] {}", "[b] in {}", "{}[b]"]))
def test_any_text_is_a_spec_or_a_spec_error(text, frame):
    with contextlib.suppress(tc.SpecError):
        spec = tc.Spec(frame.format(text))
        assert eval(repr(spec)) == spec


SPECS = st.recursive(
    st.sampled_from([text for pair in SAME for text in pair] + [None, ...]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.text(max_size=3) | st.integers(), inner, max_size=3)
        | st.builds(tc.Each, inner, st.sampled_from([None, 3, "n"]))
        | st.builds(lambda a, b: tc.Spec(a) | b, inner, inner)
    ),
    max_leaves=8,
)


@given(SPECS)
def test_repr_makes_an_equal_spec(spec):
    assert eval(repr(tc.Spec(spec))) == tc.Spec(spec)
