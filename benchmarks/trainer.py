"""A training job with a sleep for the GPU's step, alone or under torchrun.

Before each epoch and at the end, its first rank prints a line of JSON and waits for an answer.
"""

import json
import os
import sys
import time

import torch
import torch.distributed as ranks

BATCH = 64


class Rows(torch.utils.data.Dataset):
    def __init__(self, path: str, column: str, count: int) -> None:
        self.path, self.column, self.count, self.table = path, column, count, None

    def __len__(self) -> int:
        return self.count

    def __getitems__(self, rows: list[int]) -> torch.Tensor:
        import lance  # only in the workers, since it is not safe to fork

        self.table = self.table or lance.dataset(self.path)
        values = self.table.take(rows, ["label", self.column])[self.column].combine_chunks()
        return torch.frombuffer(bytearray(values.buffers()[-1]), dtype=torch.uint8)


def main(path: str, column: str, count: str, rows_a_second: str, epochs: str) -> None:
    def meet(**seen: float | None) -> None:
        if size > 1:
            ranks.barrier()
        if rank == 0:
            print(json.dumps({"at": time.time(), **seen}), flush=True)
            input()
        if size > 1:
            ranks.barrier()

    torch.set_num_threads(1)
    rank, size = (int(os.environ.get(name, own)) for name, own in (("RANK", 0), ("WORLD_SIZE", 1)))
    if size > 1:
        ranks.init_process_group("gloo")
    rows = Rows(path, column, int(count))
    order = torch.utils.data.DistributedSampler(rows, size, rank)
    options = {"num_workers": 2 if size == 1 else 1, "persistent_workers": True}
    loader = torch.utils.data.DataLoader(rows, BATCH, sampler=order, collate_fn=_same, **options)
    step = BATCH * size / float(rows_a_second)
    meet()
    for epoch in range(int(epochs)):
        order.set_epoch(epoch)
        began, first = time.time(), None
        for _ in loader:
            first = first or time.time()
            time.sleep(step)
        meet(began=began, first=first)


def _same(batch: torch.Tensor) -> torch.Tensor:
    return batch


if __name__ == "__main__":
    main(*sys.argv[1:])
