"""Comparison of a public function's parameters with the released ones."""

import inspect
from annotationlib import Format

from tests.compatibility.snapshots import load_snapshot


def describe_parameters(function):
    """List each parameter's name, kind and default."""
    signature = inspect.signature(function, annotation_format=Format.STRING)
    return [
        [parameter.kind.name, str(parameter.replace(annotation=parameter.empty))]
        for parameter in signature.parameters.values()
    ]


def assert_accepts_released_calls(name, function):
    """`function` may gain optional parameters, but released ones keep their names, positions and defaults."""
    actual = describe_parameters(function)
    expected = load_snapshot("signatures", name, lambda: actual)

    expected_positional = [text for kind, text in expected if kind.startswith("POSITIONAL")]
    actual_positional = [text for kind, text in actual if kind.startswith("POSITIONAL")]
    assert actual_positional[: len(expected_positional)] == expected_positional, name

    # Callers never spell the names of *args and **kwargs.
    actual_kinds = {kind for kind, _ in actual}
    actual_texts = {text for _, text in actual}
    for kind, text in expected:
        if kind.startswith("VAR_"):
            assert kind in actual_kinds, f"{name} lost {text}"
        elif kind == "KEYWORD_ONLY":
            assert text in actual_texts, f"{name} lost {text}"
        else:
            assert [kind, text] in actual, f"{name} changed how {text} is passed"

    expected_texts = {text for _, text in expected}
    for text in actual_texts - expected_texts:
        assert "=" in text or text.startswith("*"), f"{name} gained the required parameter {text}"
