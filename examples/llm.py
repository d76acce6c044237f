"""From a `transformers` language model to a file for an app, and from that file to an answer."""

import hexport

lowered = hexport.lower_llm("HuggingFaceTB/SmolLM2-135M-Instruct", soc="SM8650", context=256)
lowered.save("llm.pte")
print(lowered.report)

for piece in hexport.load("llm.pte").stream("What is the capital of France?", max_new_tokens=16):
    print(piece, end="", flush=True)
