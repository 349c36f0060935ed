import pytest
from scripted_model import edit, fenced

from kernelwright.llm.replies import NoCode, candidate_in, chance_in, choice_in, without_reasoning
from kernelwright.search.llm import constants
from kernelwright.search.llm.duplicates import fingerprint

CODE = "class ModelNew(Model):\n    def forward(self, x):\n        return double(x)\n"
DRAFT = CODE.replace("double", "triple")


@pytest.mark.parametrize(
    "reply",
    [
        CODE,
        fenced(CODE).replace("\n", "\r\n"),
        f"```\n{CODE}",
        fenced(DRAFT) + fenced(CODE) + fenced("model = ModelNew()\n") + "```sh\npython run.py\n```",
        f"<think>{fenced(DRAFT)}</think>{fenced(CODE)}",
        f"{fenced(DRAFT)}</think>{fenced(CODE)}",
        edit("triple(x)", "double(x)"),
        fenced(edit("triple(x)", "double(x)")),
    ],
)
def test_the_candidate_is_found(reply):
    assert candidate_in(without_reasoning(reply)[1], parent=DRAFT) == CODE


def test_a_file_in_several_blocks_is_joined():
    found = candidate_in(fenced("def double(x): ...\n") + fenced("unused = 1\n") + fenced(CODE))
    assert found == f"def double(x): ...\n\n\n{CODE}"


@pytest.mark.parametrize(
    ("reply", "cut_off", "complaint"),
    [
        ("", False, "empty"),
        ("I cannot.", False, "no Python code block"),
        (f"```python\n{CODE}", True, "cut off"),
        (f"<think>{fenced(CODE)}", True, "cut off"),
        (edit("x", "y"), False, "occurs 2 times"),
    ],
)
def test_a_reply_without_one_says_why(reply, cut_off, complaint):
    with pytest.raises(NoCode, match=complaint):
        candidate_in(without_reasoning(reply)[1], CODE, cut_off)


def test_a_choice_and_a_chance_are_read_from_prose():
    assert choice_in("**Vectorize**, rather than tile.", ["tile", "vectorise"]) == "vectorise"
    assert choice_in("No idea.", ["tile", "vectorise"]) == "tile"
    assert (chance_in("With 1024 threads, 35%."), chance_in("Unsure.")) == (0.35, 0.5)


def test_only_comments_and_spacing_make_a_duplicate():
    code = 'load("""\n#define N 1\nint a = b - -c; f("x  y");\n""")\n'
    same = '"""About."""\nload( """\n  #define N 1\n\nint a=b - -c; /* why */ f("x  y"); // so\n""")  # here\n'
    assert fingerprint(code) == fingerprint(same)
    for old, new in [("- -", "--"), ("1\n", "1 "), ("x  y", "x y"), ("N 1", "N 1  // tune: 1, 2")]:
        assert fingerprint(code) != fingerprint(code.replace(old, new))


def test_constants_are_declared_in_python_and_c():
    code = (
        "A: int = 2  # tune: 1, 2, 4\n#define B 8 // tune: 8, 16\nconstexpr int C = 3;  // tune: 5\nD = 1  # tune it\n"
    )
    assert constants.setting_of(code) == "A=2, B=8, C=3"
    found = set(map(constants.setting_of, constants.neighbours(code)))
    assert found == {"A=1, B=8, C=3", "A=4, B=8, C=3", "A=2, B=16, C=3", "A=2, B=8, C=5"}
