import pytest

from triode.pipeline.prompt import context


def test_each_layer_is_sent_in_order_and_again_only_when_it_changes():
    layers = dict.fromkeys(reversed(context.TOPICS), "text")
    sent = {
        message.topic: message for message in context.changed_layers(layers, {}, context.TOPICS)
    }
    assert tuple(sent) == context.TOPICS
    again = context.changed_layers(layers | {"memory": "other"}, sent)
    assert [message.topic for message in again] == ["memory"]


def test_a_layer_with_an_unknown_topic_is_an_error():
    with pytest.raises(ValueError, match="unknown prompt topic 'skils'"):
        list(context.changed_layers({"skils": "text"}, {}))
