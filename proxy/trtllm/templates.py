"""`allow_request_chat_template: false`: a template is code, and no client's may reach a worker."""

from proxy.protocol.errors import bad_field
from proxy.protocol.fields import NULL, Fields, read


def refuse_templates(body: Fields) -> None:
    """For every route, since engines also render chats for embeddings, reranking and Responses."""
    arguments = read(body, "chat_template_kwargs", Fields) or {}  # Some engines obey one there.
    if any(fields.get("chat_template", NULL) != NULL for fields in (body, arguments)):
        raise bad_field("chat_template", "is not allowed: `allow_request_chat_template` is off")
