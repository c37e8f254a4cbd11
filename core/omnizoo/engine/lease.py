"""Encoded media that stay from one request to the next."""

from omnizoo.quota import rank_now


class Lease:
    """Shared by requests that follow each other about the same media, which nobody will ask about again.

    It holds their rows from a request's first step until the next request is admitted, and they keep their place in
    the queue. It lapses if a request has to wait, since that might be for the very room that it holds. Their pages
    stay out of the prefix cache. End it with `EncoderCache.discard`.
    """

    def __init__(self, priority: int) -> None:
        self.priority, self.rank = priority, rank_now(priority)
