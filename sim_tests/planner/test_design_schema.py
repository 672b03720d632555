"""The keys of design.json stand apart from the fields that they fill."""

import json
from dataclasses import dataclass, fields

import pytest

from convloom.model.errors import ConvloomError
from convloom.planner import design_schema
from convloom.planner.design import Design
from convloom.planner.design_schema import Key, Record
from support.paths import TESTS


def records_in(form):
    if isinstance(form, Record):
        yield form
        for key in form.keys:
            yield from records_in(key.form)
    elif hasattr(form, "form"):
        yield from records_in(form.form)


def test_every_field_has_a_key():
    """One without a key would be lost on saving, and two different cores would share an id."""
    forms = [Record(Design, design_schema.DESIGN_KEYS), *vars(design_schema).values()]
    records = [record for form in forms if not isinstance(form, type) for record in records_in(form)]
    assert {"Design", "CompactConfig", "Shape", "Strategy"} < {record.dataclass_type.__name__ for record in records}
    for record in records:
        assert sorted(key.attribute for key in record.keys) == sorted(
            field.name for field in fields(record.dataclass_type)
        )


def test_a_new_field_leaves_the_stored_form_alone_while_it_has_its_default():
    @dataclass
    class Engine:
        renamed_depth: int
        wings: int = 4

    record = Record(Engine, (Key("depth", field="renamed_depth"), Key("wings", optional=True)))
    assert record.read({"depth": 512}, "engine") == Engine(512)
    assert record.write(Engine(512)) == {"depth": 512}
    assert record.write(Engine(512, 8)) == {"depth": 512, "wings": 8}
    assert record.read({"depth": 512, "wings": 8}, "engine") == Engine(512, 8)


def test_an_engine_with_an_unknown_key_is_refused(tmp_path):
    stored = json.loads((TESTS / "formats/design2-program1/design.json").read_text())
    stored["engines"][0]["wings"] = 8
    (tmp_path / "design.json").write_text(json.dumps(stored))
    with pytest.raises(ConvloomError, match="unknown key wings"):
        Design.load(tmp_path)
