"""Fine-tune a pretrained language model with LoRA, with one client for each role in Shakespeare's plays.

pip install torch transformers peft
python examples/lora_shakespeare.py                    # on speeches that it makes up
python examples/lora_shakespeare.py --data input.txt   # tinyshakespeare, from github.com/karpathy/char-rnn
python examples/lora_shakespeare.py --data input.txt --ffa --out ffa-run --adapter adapter
"""

import argparse
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import peft
import torch
import transformers

import fedloom as fl

LENGTH = 64
SHORTEST_ROLE = 2000


def made_up_play():
    words = np.random.default_rng(0).choice(
        ["thou", "art", "my", "good", "lord", "speak", "night"], (10, 500)
    )
    return "\n\n".join(f"ROLE {number}:\n{' '.join(speech)}" for number, speech in enumerate(words))


def roles_in(text, tokenizer):
    """Blank lines part the speeches, and each is headed `NAME:`."""
    speeches = defaultdict(str)
    for speech in text.split("\n\n"):
        name, _, lines = speech.strip().partition(":\n")
        speeches[name] += lines + "\n"
    roles = {}
    for name, lines in speeches.items():
        if len(lines) >= SHORTEST_ROLE:
            ids = np.array(tokenizer(lines, verbose=False)["input_ids"])
            end = (len(ids) - 1) // LENGTH * LENGTH
            # Each position's label is the token that follows it.
            roles[name] = {"x": ids[:end].reshape(-1, LENGTH), "y": ids[1 : end + 1].reshape(-1, LENGTH)}
    return fl.from_clients(roles)


def with_lora(name, dtype, ffa):
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    net = peft.get_peft_model(base, peft.LoraConfig(r=8, lora_alpha=16, task_type="CAUSAL_LM"))
    if ffa:
        # The mean of B @ A is not the mean of B times the mean of A, unless all clients keep one A.
        for key, weight in net.named_parameters():
            if "lora_A" in key:
                weight.requires_grad_(False)
    return net


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, help="speeches, each headed NAME:")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="its name on the hub, or its folder")
    parser.add_argument("--rounds", type=int, default=10, help="default: %(default)s")
    parser.add_argument("--ffa", action="store_true", help="FFA-LoRA (Sun et al., 2024): train B alone")
    parser.add_argument("--bfloat16", action="store_true", help="hold the frozen weights in half the memory")
    parser.add_argument("--out", help="a folder for the run, to go on from after a stop")
    parser.add_argument("--adapter", help="a folder for the adapter, for PeftModel.from_pretrained")
    arguments = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    text = arguments.data.read_text("utf-8") if arguments.data else made_up_play()
    train, test = roles_in(text, tokenizer).split_clients([0.9, 0.1])
    dtype = torch.bfloat16 if arguments.bfloat16 else torch.float32
    model = fl.Model(
        lambda: with_lora(arguments.model, dtype, arguments.ffa),
        "cross_entropy",
        ["perplexity"],
        inputs={"input_ids": "x"},
        class_axis=-1,
    )
    # Four steps a round, each on two batches of four rows.
    optimizer = fl.optim.Accumulate(fl.optim.Warmup(fl.optim.AdamW(0.003), steps=2), batches=2)
    sim = fl.Simulation(
        model,
        train,
        fl.algorithms.fedavg(optimizer),
        clients_per_round=min(3, len(train)),
        batch_size=4,
        steps=8,
    )
    print(
        f"Perplexity on {len(test)} other roles, before: {sim.evaluate(sim.init(), test)['perplexity']:.1f}"
    )
    run = sim.run(arguments.rounds, out=arguments.out)
    print(f"After {arguments.rounds} rounds: {sim.evaluate(run.state, test)['perplexity']:.1f}")
    if arguments.adapter:
        sim.export(run.state).save_pretrained(arguments.adapter)


if __name__ == "__main__":
    try:
        main()
    except fl.FedloomError as error:
        sys.exit(str(error))
