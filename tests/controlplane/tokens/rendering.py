"""Small templates that show what an engine hands to a template."""

import json

import msgspec

from controlplane.tokens.chat_template import ChatTemplate
from controlplane.tokens.style import ChatRenderer, ChatStyle

LOOP = "{% for m in messages %}{% for part in m.content %}{% endfor %}{% endfor %}"


def fields_of(body):
    return {name: msgspec.Raw(msgspec.json.encode(value)) for name, value in body.items()}


def render(engine, source, body, defaults=None):
    templates = {"default": ChatTemplate(source, {})}
    return ChatRenderer(templates, {}, ChatStyle(engine, None, defaults or {})).render(
        fields_of(body)
    )


def seen(engine, variable, body, *, template="", defaults=None):
    """The value that a variable has for a template. One that is not defined is "undefined"."""
    source = f"{template}{{{{ {variable} | default('undefined') | tojson }}}}"
    return json.loads(render(engine, source, body, defaults).text)
