"""Thread-based mapping, prefetching and batching with bounded memory."""

import contextvars
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

MAX_PARALLEL_REQUESTS = 16
DEFAULT_PREFETCH_COUNT = 4  # for items as large as a file
CLOSE_POLL_INTERVAL_SECONDS = 0.2


class ContextThreadPoolExecutor(ThreadPoolExecutor):
    """A thread pool whose tasks inherit the submitter's context variables, such as retry policy."""

    def submit[**Params, Result](
        self, function: Callable[Params, Result], /, *args: Params.args, **kwargs: Params.kwargs
    ) -> Future[Result]:
        return super().submit(contextvars.copy_context().run, partial(function, *args, **kwargs))


def map_in_threads[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    thread_count: int = MAX_PARALLEL_REQUESTS,
) -> list[Result]:
    """Apply an I/O-bound `function` to all `items` concurrently, and return the ordered results."""
    with ContextThreadPoolExecutor(thread_count) as executor:
        return list(executor.map(function, items))


def map_with_prefetch[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    prefetch_count: int = DEFAULT_PREFETCH_COUNT,
) -> Iterator[Result]:
    """Apply `function` to `items` lazily, for results that would not all fit in memory.

    Args:
        function: Called on a thread pool.
        items: Consumed on the calling thread.
        prefetch_count: The number of threads, and of results computed ahead of the consumer.

    Yields:
        The results, in the order of `items`.
    """
    with ContextThreadPoolExecutor(prefetch_count) as executor:
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(executor.submit(function, item))
            if len(pending) > prefetch_count:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


class PrefetchIterator[Item]:
    """Interleaves the items that several threads produce ahead of the consumer.

    Args:
        sources: Pairs of an iterable and the executor on which to iterate over it.
        capacity: The maximum number of buffered items, over all sources.
    """

    def __init__(
        self, sources: Sequence[tuple[Iterable[Item], ThreadPoolExecutor]], capacity: int
    ) -> None:
        self._entries = queue.SimpleQueue[tuple[Item] | Future[None]]()
        self._capacity, self._closed = threading.Semaphore(capacity), threading.Event()
        self._source_count = len(sources)
        for items, executor in sources:
            executor.submit(self._produce_items, items).add_done_callback(self._entries.put)

    def __iter__(self) -> Iterator[Item]:
        """Yield the items as they arrive, and raise the first error of any source."""
        while self._source_count:
            if isinstance(entry := self._entries.get(), Future):
                self._source_count -= 1
                entry.result()
            else:
                self._capacity.release()
                yield entry[0]

    def close(self) -> None:
        """Stop each producer after its current item."""
        self._closed.set()

    def _produce_items(self, items: Iterable[Item]) -> None:
        for item in () if self._closed.is_set() else items:
            while not self._closed.is_set():
                if self._capacity.acquire(timeout=CLOSE_POLL_INTERVAL_SECONDS):
                    break
            if self._closed.is_set():
                return
            self._entries.put((item,))


def pack_items[Item](
    items: Iterable[Item], get_size: Callable[[Item], int], capacity: int
) -> Iterator[list[Item]]:
    """Group consecutive `items` into batches of bounded size.

    Args:
        items: The items, whose order is preserved.
        get_size: Returns the size of an item, in the unit of `capacity`.
        capacity: The maximum total size of a batch. A larger item forms a batch of its own.

    Yields:
        Non-empty batches, each as soon as it is full.
    """
    batch: list[Item] = []
    batch_size = 0
    for item in items:
        item_size = get_size(item)
        if batch and batch_size + item_size > capacity:
            yield batch
            batch, batch_size = [], 0
        batch.append(item)
        batch_size += item_size
        if batch_size >= capacity:
            yield batch
            batch, batch_size = [], 0
    if batch:
        yield batch
