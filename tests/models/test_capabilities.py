"""No family ignores a request field or an option in silence."""

import dataclasses

import pytest

from diptych import InputError, Request
from diptych.config.options import Options
from diptych.kernels.sampling import SamplingParams
from diptych.models import capabilities_of
from diptych.request import Tag, fields_tagged

FAMILIES = [capabilities_of(name) for name in ("HunyuanImage-3.0", "GLM-Image", "Z-Image")]
families = pytest.mark.parametrize("capabilities", FAMILIES, ids=lambda capabilities: capabilities.family)


def test_every_field_and_option_is_supported_by_some_family_and_nothing_else_is_listed():
    assert set().union(*(family.request_fields for family in FAMILIES)) == Request.model_fields.keys()
    assert set().union(*(family.options for family in FAMILIES)) == Options.model_fields.keys()
    assert fields_tagged(Tag.SAMPLING) == SamplingParams._fields


@families
def test_a_field_that_is_not_listed_is_refused_or_warned_of(capabilities):
    assert capabilities.check_request(Request(prompt="a fox")) == []
    for name in Request.model_fields.keys() - {"messages", "output"}:
        lacking = dataclasses.replace(capabilities, request_fields=capabilities.request_fields - {name})
        request = Request(prompt="a fox").model_copy(update={name: [2] if name == "images" else 2})
        if name in fields_tagged(Tag.INPUT, Tag.PRECOMPUTED):
            with pytest.raises(InputError, match=name):
                lacking.check_request(request)
        else:
            (warning,) = lacking.check_request(request)
            assert warning.startswith(f"{name} has no effect: {capabilities.family} has no ")


@families
def test_an_option_that_is_not_listed_is_reset_with_a_warning(capabilities):
    lacking = dataclasses.replace(capabilities, options=capabilities.options - {"max_inflight"})
    options, warnings = lacking.check_options(Options(max_inflight=3, max_num_seqs=2))
    assert (options.max_inflight, options.max_num_seqs) == (None, 2)
    assert warnings == [f"max_inflight has no effect: {capabilities.family} has no such setting."]
