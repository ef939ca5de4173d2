"""What other trainers call the things that jengine reads. Each tuple begins with jengine's own name."""

# Columns of a row.
CHATS = ("messages", "conversations", "conversation")
PROMPTS = ("prompt", "instruction", "question")
SPARE_PROMPTS = ("query", "problem")  # Read only in a row that has none of PROMPTS.
INPUTS = ("input", "context")
REPLIES = ("completion", "output", "response", "answer")
CHOSEN = ("chosen", "preferred_output", "chosen_response")
REJECTED = ("rejected", "non_preferred_output", "rejected_response", "rejected_messages")
SYSTEMS = ("system", "system_prompt")
TOOLS = ("tools", "functions")
IMAGES = ("images", "image")
TEMPLATE_ARGS = ("template_args", "chat_template_kwargs")
TEMPLATE_COLUMNS = ("enable_thinking", "reasoning_effort", "documents")  # Each is a template's argument by itself.
ROW_WEIGHTS = ("weight", "sample_weight", "loss_weight", "loss_scale")
ROW_FLAGS = ("train", "trainable", "kto_tag")  # False marks a row that must not be imitated, as under `label`.
TOKEN_MASKS = ("weights", "loss_mask", "completion_mask", "assistant_masks", "assistant_tokens_mask")

# Keys of a message.
ROLE = ("role", "from")
CONTENT = ("content", "value", "parts")
CALLS = ("tool_calls", "function_call")
REASONING = ("reasoning_content", "reasoning", "thinking")  # Templates differ, so a message gets all three.
WEIGHTS = (
    "weight",
    "loss",
    "loss_scale",
    "loss_weight",
    "loss_mask",
    "step_loss_mask",
    "train",
    "training",
    "trainable",
)
MASKS = ("masked", "mask")  # True means that the turn is not trained.
SPAN_WEIGHTS = ("train_detail", "training_detail")  # Weights for stretches of a turn, which jengine refuses.
EXCHANGES = (("human", "assistant"), ("user", "assistant"), ("input", "output"))  # Two turns in one object.

# Roles.
CALL_ROLES = ("function_call", "tool_call")  # An assistant turn whose content is a call.
ROLES = {
    "system": (),
    "developer": (),
    "user": ("human",),
    "assistant": ("gpt", "chatgpt", "bing", "bard", "model", "bot", "ai", *CALL_ROLES),
    "tool": ("function", "function_response", "tool_response", "observation", "ipython"),
}

# The types of a content's parts, and the keys of their values.
TEXT_PARTS = ("text", "input_text", "output_text", "")
REASONING_PARTS = ("reasoning", "thinking")
CALL_PARTS = ("tool_call", "tool_use")
PART_TEXT = ("text", "value", "content", "thinking", "reasoning")
PART_IMAGE = ("image", "image_url", "path", "url", "value")

# Keys of a call, and of a tool.
ARGUMENTS = ("arguments", "parameters", "args", "params", "kwargs", "input")
PARAMETERS = ("parameters", "input_schema")
