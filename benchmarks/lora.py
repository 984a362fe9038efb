"""A round of LoRA on distilgpt2, beside a plain PyTorch loop: the ratios of their time and of their peak memory.

python benchmarks/lora.py [--batch-size 4] [--length 64] [--steps 4] [--bfloat16]
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import time

import numpy as np

CLIENTS, ROUNDS, REPEATS, RATE = 3, 4, 2, 0.001


def network(arguments):
    import peft
    import torch
    import transformers

    torch.manual_seed(0)
    dtype = torch.bfloat16 if arguments.bfloat16 else torch.float32
    base = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", dtype=dtype)
    return peft.get_peft_model(base, peft.LoraConfig(r=8, task_type="CAUSAL_LM", fan_in_fan_out=True))


def on_fedloom(net, clients, arguments):
    import fedloom as fl

    model = fl.Model(net, "cross_entropy", ["perplexity"], inputs={"input_ids": "x"}, class_axis=-1)
    algorithm = fl.algorithms.fedavg(fl.optim.AdamW(RATE))
    sim = fl.Simulation(model, fl.from_clients(clients), algorithm, batch_size=arguments.batch_size)
    state = sim.init()
    while True:
        state, _ = sim.step(state)
        yield


def plain(net, clients, arguments):
    import torch

    trained = [weight for weight in net.train().parameters() if weight.requires_grad]
    server = [weight.detach().clone() for weight in trained]
    while True:
        ends = []
        for rows in clients.values():
            with torch.no_grad():
                torch._foreach_copy_(trained, server)
            optimizer = torch.optim.AdamW(trained, RATE)
            for x, y in zip(*(torch.tensor(rows[k]).split(arguments.batch_size) for k in "xy"), strict=True):
                optimizer.zero_grad()
                logits = net(input_ids=x).logits.flatten(0, 1).float()
                torch.nn.functional.cross_entropy(logits, y.flatten()).backward()
                del logits
                optimizer.step()
            ends.append([weight.detach().clone() for weight in trained])
        server = [torch.stack(each).mean(0) for each in zip(*ends, strict=True)]
        yield


def measure(arguments):
    shape = CLIENTS, arguments.steps * arguments.batch_size, arguments.length + 1
    tokens = np.random.default_rng(0).integers(0, 50_257, shape)
    clients = {str(number): {"x": ids[:, :-1], "y": ids[:, 1:]} for number, ids in enumerate(tokens)}
    rounds, seconds = globals()[arguments.side](network(arguments), clients, arguments), []
    for _ in range(ROUNDS):
        began = time.perf_counter()
        next(rounds)
        seconds.append(time.perf_counter() - began)
    print(json.dumps([seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024]))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--length", type=int, default=64)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--bfloat16", action="store_true")
    parser.add_argument("--side", choices=["plain", "on_fedloom"], help=argparse.SUPPRESS)
    if (arguments := parser.parse_args()).side:
        return measure(arguments)

    runs = {"plain": [], "on_fedloom": []}
    for side in [*runs] * REPEATS:
        done = subprocess.run([sys.executable, *sys.argv, "--side", side], stdout=subprocess.PIPE, check=True)
        runs[side].append(json.loads(done.stdout.splitlines()[-1]))
    found = {}
    for side, own in runs.items():
        later = statistics.median(each for seconds, _ in own for each in seconds[1:])
        found[side] = later, max(peak for _, peak in own)
        print(f"{side}: {later:.2f} s a round, {own[0][0][0]:.1f} s for the first, {found[side][1]:,.0f} MiB")
    time_ratio, memory_ratio = np.divide(found["on_fedloom"], found["plain"])
    return print(f"fedloom takes {time_ratio:.2f} times the time and {memory_ratio:.2f} times the memory.")


if __name__ == "__main__":
    main()
