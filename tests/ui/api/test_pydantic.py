import json
from datetime import date
from typing import Annotated, Literal

import msgspec
import pytest
from pydantic import BaseModel, Field, RootModel, field_validator

import triode
from tests.support.model import call


class Cat(BaseModel):
    kind: Literal["cat"]
    born: date = Field(alias="bornOn")


class Dog(BaseModel):
    kind: Literal["dog"]
    pups: list["Dog"] = []


class Home(BaseModel):
    title: str
    pet: Cat | Dog = Field(discriminator="kind")

    @field_validator("title")
    @classmethod
    def is_capitalised(cls, title):
        if not title.istitle():
            raise ValueError("needs a capital")
        return title


CAT = {"kind": "cat", "bornOn": "2020-02-29"}


async def test_a_model_is_a_strict_result(harness, model):
    answers = [{"title": "A", "pet": {}}, {"title": "A", "pet": CAT}, {"title": "a", "pet": CAT}]
    model.script(*map(json.dumps, answers))
    async with triode.open_agent(env=harness.env) as agent:
        thread = await agent.start(cwd=harness.work)
        assert (await thread.run("Go.", output=Home)).output.pet.born == date(2020, 2, 29)
        with pytest.raises(triode.TurnFailed, match=r"title: .*needs a capital"):
            await thread.run("Go.", output=Home)
        with pytest.raises(triode.TriodeError, match="no named fields"):
            await thread.run("Go.", output=RootModel[list[int]])
    sent = model.requests[0].body["text"]["format"]
    assert sent["strict"] and sent["schema"]["required"] == ["title", "pet"]
    assert "oneOf" not in json.dumps(sent)


async def test_tools_take_and_return_models(harness, model):
    def adopt(cat: Cat) -> Cat:
        return cat

    def pick(json: list[Cat], _at: Annotated[int, Field(ge=0)], n: int = Field(2, gt=1)) -> list:
        return [json[_at]] * n

    def mixed(cat: Cat, count: Annotated[int, msgspec.Meta(gt=0)]) -> None: ...

    picks = [{"_at": "0"}, {"_at": -1}, {"_at": 0, "n": 1}, {"_at": 0, "other": 1}]
    model.script([call("adopt", **CAT), *(call("pick", json=[CAT], **p) for p in picks)], "Done.")
    async with triode.open_agent(env=harness.env) as agent:
        await (await agent.start(cwd=harness.work, tools=[adopt, pick])).run("Go.")
        with pytest.raises(triode.TriodeError, match="mixes"):
            await agent.start(tools=[mixed])
    adopted, picked, *refused = model.requests[1].outputs
    assert (json.loads(adopted), json.loads(picked)) == (CAT, [CAT, CAT])
    assert [text.split(": ")[:2] for text in refused] == [
        ["Invalid arguments", name] for name in ("_at", "n", "other")
    ]
    assert model.requests[0].tools["pick"]["parameters"]["required"] == ["json", "_at"]
