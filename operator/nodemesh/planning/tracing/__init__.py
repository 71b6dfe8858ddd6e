"""Explains one connection for `doctor`: its ends, the rules on its way, and how it fared."""
