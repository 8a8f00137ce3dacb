"""The standard workload, which both sides of `versus_trl.py` run."""

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # the shape of policy, reference, critic and reward model alike
ROLLOUTS = 16  # in a step, which is one optimizer step
NEW_TOKENS = 32
LEARNING_RATE = 1e-6
PROMPT_LENGTHS = [round(16 + 48 * i / 15) for i in range(ROLLOUTS)]
TEXT = (
    "The ferry left before sunrise, and most of its passengers slept on the benches with their coats pulled over them. "
    "A nurse on her way home from a night shift counted the buoys as they slid past the window, as she did every week. "
    "Below deck two mechanics argued about a pump that had been making the same noise since the winter before last. "
    "When the island came into view, someone opened the door, and cold air carried in the smell of diesel and seaweed. "
    "Nobody hurried, because the bus always waited for the boat and its driver knew every one of them by name."
)
