"""The one decision whether to reuse a result, and its reasons."""
