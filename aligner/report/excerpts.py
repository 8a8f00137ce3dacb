"""Shortens long texts for the page, and says what it left out."""

MAX_CHARACTERS = 4000


def prompt_excerpt(prompt: str) -> str:
    left_out = len(prompt) - MAX_CHARACTERS
    return prompt if left_out <= 0 else f"[{left_out:,} earlier characters are left out]\n{prompt[left_out:]}"


def response_excerpt(response: str) -> str:
    """The middle goes, since an answer usually comes last."""
    left_out = len(response) - MAX_CHARACTERS
    if left_out <= 0:
        return response
    half = MAX_CHARACTERS // 2
    return f"{response[:half]}\n[{left_out:,} characters are left out]\n{response[-half:]}"
