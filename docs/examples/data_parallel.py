"""Data-parallel training over several processes.

    python data_parallel.py --local 2      starts two processes on this machine
    python data_parallel.py                joins a cluster that JAX knows (Slurm, Open MPI, ...)
    python data_parallel.py --coordinator HOST:PORT --processes N --index I      joins any other

The model learns to repeat its input two steps late, on ragged batches and with dropout. The
losses and the trained weights do not depend on the number of processes.
"""

import argparse
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import PartitionSpec as P

import jaxrnn

BATCH, STEPS, FEATURES, HIDDEN = 32, 12, 4, 32


@jaxrnn.register
class Model(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        cell = jaxrnn.GRUCell(FEATURES, HIDDEN, rngs=rngs)
        self.rnn = jaxrnn.RNN(jaxrnn.DropoutWrapper(cell, output_rate=0.1, state_rate=0.1))
        self.head = nnx.Linear(HIDDEN, FEATURES, rngs=rngs)

    def __call__(self, inputs: jax.Array, lengths: jax.Array, key: jax.Array) -> jax.Array:
        return self.head(self.rnn(inputs, seq_lengths=lengths, rngs=key))


@nnx.jit
def train_step(model: Model, optimizer: nnx.Optimizer, step: int, *batch: jax.Array) -> jax.Array:
    inputs, targets, lengths = batch

    def loss(model: Model) -> jax.Array:
        errors = model(inputs, lengths, jax.random.key(step)) - targets
        valid = np.arange(STEPS) < lengths[:, None]
        return (errors**2).mean(-1).mean(where=valid)

    value, gradients = nnx.value_and_grad(loss)(model)
    optimizer.update(model, gradients)
    return value


def own_rows(step: int) -> list[np.ndarray]:
    """This process's share of a batch. A real loader would read only these rows."""
    rng = np.random.default_rng(step)
    inputs = rng.standard_normal((BATCH, STEPS, FEATURES), np.float32)
    targets = np.pad(inputs, ((0, 0), (2, 0), (0, 0)))[:, :STEPS]
    batch = inputs, targets, rng.integers(3, STEPS + 1, BATCH, np.int32)
    return [np.split(array, jax.process_count())[jax.process_index()] for array in batch]


def train(steps: int) -> Model:
    mesh = jax.make_mesh((jax.device_count(),), ("data",))
    by_row = jax.NamedSharding(mesh, P("data"))
    with jax.set_mesh(mesh):
        model = nnx.jit(lambda: Model(nnx.Rngs(0)))()
        optimizer = nnx.Optimizer(model, optax.adam(0.02), wrt=nnx.Param)
        for step in range(1, steps + 1):
            batch = [jax.make_array_from_process_local_data(by_row, a) for a in own_rows(step)]
            loss = float(train_step(model, optimizer, step, *batch))
            if jax.process_index() == 0 and step % 10 == 0:
                print(f"step {step}: loss {loss:.7f}", flush=True)
    return model


def launch(count: int, arguments: list[str]) -> int:
    """Runs `count` copies of this program over loopback, and stops all if one fails."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, __file__, *arguments, f"--coordinator={address}"]
    workers = [
        subprocess.Popen([*command, f"--processes={count}", f"--index={i}"]) for i in range(count)
    ]
    try:
        while None in (codes := [worker.poll() for worker in workers]) and not any(codes):
            time.sleep(0.1)
        return int(any(codes))
    finally:
        for worker in workers:
            worker.kill()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--local", type=int, metavar="N", help="start N processes on this machine")
    parser.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    parser.add_argument("--processes", type=int, help="how many processes take part")
    parser.add_argument("--index", type=int, help="which of them this one is")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--save", type=Path, metavar="PATH", help="a file for the trained model")
    options = parser.parse_args()
    if options.local:
        saving = [f"--save={options.save}"] if options.save else []
        sys.exit(launch(options.local, [f"--steps={options.steps}", *saving]))
    jax.distributed.initialize(
        options.coordinator,
        options.processes,
        options.index,
        coordinator_bind_address=options.coordinator,
        # Detection asks cloud metadata servers, which given settings make needless.
        cluster_detection_method="deactivate" if options.coordinator else None,
    )
    model = train(options.steps)
    if options.save and jax.process_index() == 0:  # Every process holds all the weights.
        jaxrnn.save(model, options.save)


if __name__ == "__main__":
    main()
