"""The names of columns that mean something without a setting. docs/data.md lists them."""

# In each of these, the first that a row fills is the one that counts.
CONVERSATIONS = ("messages", "conversations", "conversation")
PROMPTS = ("prompt", *CONVERSATIONS, "question", "problem", "instruction", "query", "input")
REPLIES = ("completion", "response", "output", "solution", "answer")
SYSTEMS = ("system", "system_prompt")
DETAILS = ("input", "context")  # Alpaca's and Dolly's additions to an instruction
PAIRS = (
    ("chosen", "rejected"),
    ("chosen_messages", "rejected_messages"),
    ("chosen_response", "rejected_response"),
    ("chatgpt", "llama2-13b-chat"),  # the first release of the Orca pairs
)
SIDES = sum(PAIRS, ())
KNOWN = frozenset((*PROMPTS, *REPLIES, *SYSTEMS, *DETAILS, *SIDES, "text", "tools", "history"))
