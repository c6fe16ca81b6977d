"""What goes over the wire: JSON bodies, errors, server-sent events and OpenAI's chunks."""
