"""Make tests/api.txt and docs/api.md again. Run `python -m scripts.api` in the checkout's root."""

from scripts.api.texts import texts

for path, text in texts().items():
    path.write_bytes(text.encode())
