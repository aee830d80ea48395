"""The built-in graders of numbers and of mathematics."""

import pytest

from tpu_engine.generation.graders import functions


@pytest.mark.parametrize(
    ("completion", "right", "wrong"),
    [
        ("#### Step 1\nAdd 40 and 2.\n\\boxed{42}", "42", "1"),
        ("#### 1. Add them\nThat makes 42.", "42", "1"),
        ("#### Adding 2 numbers\nThat makes 42.\n#### Step 3", "42", "3"),
        ("#### Step 1\nAdd.\n#### 42\n\nNext, 7 hens", "42", "7"),
        ("#### The answer is 42", "42", "4"),
        ("So $\\boxed{42}$, as 6 times 7 shows. Put it in \\boxed{}.", "42", "7"),
        ("\\boxed{3} was wrong: \\boxed{\\textbf{4}}", "4", "3"),
        ("<answer>From 3 we get \\boxed{4}</answer> 5", "4", "3"),
        ("\\boxed{\\frac{7}{2}}", "3.5", "\\frac{1}{2}"),
        ("It is 7/2.", "\\dfrac72", "1/2"),
        ("We get $x = -\\frac{7}{2}$.", "-3.5", "3.5"),
        ("We get $-\\frac{7}{2}$.", "-3.5", "3.5"),
        ("\\boxed{\\tfrac{-7}2}", "- \\frac 7{2}", "2"),
        ("\\boxed{1\\frac{1}{2}}", "1.5", "0.5"),
        ("\\boxed{10{,}080}", "10,\\!080", "80"),
        ("That is $1\\,000\\,000$ in all", "1000000", "0"),
        ("\\boxed{\\$18.90}", "18.9", "90"),
        ("\\boxed{-\\$5}", "\u22125", "5"),
        ("\\boxed{90^{\\circ}}", "90^\\circ", "9"),
        ("\\boxed{25\\%}", "25", "2"),
        ("\\boxed{15\\mbox{ cm}^2}", "15 square centimetres", "2"),
        ("The area is 15 m^2.", "It comes to 15.", "2"),
        ("\\boxed{x = 5}", "2 + 3 = 5", "2"),
        ("\\boxed{1.5 \\times 10^{-3}}", "1.5e-03", "3"),
        ("From 10-3", "3", "-3"),
    ],
)
def test_gsm8k_reads_the_answer_that_was_given(completion, right, wrong):
    assert functions.gsm8k([completion] * 2, [right, wrong]) == [1, 0]


@pytest.mark.parametrize(
    "completion",
    [
        "\\boxed{2\\sqrt{3}}",
        "It is $2\\sqrt{3}$.",
        "\\boxed{2^3}",
        "So we get 3^{2}",
        "\\boxed{(2, 3)}",
        "<answer>2 or 3</answer>",
        "<answer>It must be 2\\pi</answer>",
        "So it is \\frac{\\pi}{2}",
        "\\boxed{2x}",
        "\\boxed{3/0}",
        "2" * 5000,
    ],
    ids=lambda text: text[:30],
)
def test_gsm8k_pays_for_no_part_of_a_formula(completion):
    assert functions.gsm8k([completion] * 2, ["2", "3"]) == [0, 0]


@pytest.mark.parametrize(
    ("reference", "right", "wrong"),
    [
        ("\\frac{1}{2}", "#### Step 1\nHalve it: \\boxed{0.5}", "\\boxed{\\frac{7}{2}}"),
        ("2\\sqrt{3}", "So it is $\\sqrt{12}$.", "So it is 2."),
        ("$2\\sqrt{3}$", "<answer>\\sqrt{12}</answer> and not 7", "<answer>2</answer>"),
        ("Expand it to get $\\boxed{x^2 + 2x + 1}$.", "(x+1)^2", "\\boxed{1}"),
        ("\\left( 3, \\frac{\\pi}{2} \\right)", "\\boxed{(3, \\pi/2)}", "\\boxed{(\\pi/2, 3)}"),
        ("3 * 6 = 18\n#### 18", "#### Step 1\nShe has 18.\n#### Step 2", "#### 3"),
        ("\\text{Evelyn}", "\\boxed{Evelyn}", ""),
        ("1e-03", "\\boxed{0.001}", "\\boxed{1}"),
    ],
)
def test_math_pays_for_equivalent_answers(reference, right, wrong):
    assert functions.BUILT_IN["math"]([right, wrong], [reference] * 2) == [1, 0]
