"""The guest agent. It uses only the standard library, so that it runs in any guest that has Python."""
