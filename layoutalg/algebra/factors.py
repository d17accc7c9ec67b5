"""The divisors of an extent, without counting up to its square root."""

from __future__ import annotations

import functools
import heapq
from collections.abc import Iterator, Sequence
from math import gcd

_SMALL_PRIMES = (2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37)  # as Miller-Rabin witnesses, exact up to 2**78
_MAX_RHO_STEPS = 1 << 18  # enough for factors of about 2**32


@functools.lru_cache(maxsize=256)
def prime_factors(number: int) -> tuple[int, ...]:
    """The distinct ones, in increasing order. A product of primes that are all far above 2**32 counts as one."""
    found = set()
    for prime in _SMALL_PRIMES:
        while number % prime == 0:
            found.add(prime)
            number //= prime
    waiting = [number] if number > 1 else []
    while waiting:
        number = waiting.pop()
        factor = None if _is_prime(number) else _some_factor(number)
        if factor is None:
            found.add(number)
        else:
            waiting += [factor, number // factor]
    return tuple(sorted(found))


def divisors(number: int, primes: Sequence[int]) -> Iterator[int]:
    """Those above 1, in increasing order. `primes` must include the number's prime factors."""
    waiting = [(prime, at) for at, prime in enumerate(primes) if number % prime == 0]
    while waiting:
        divisor, first = heapq.heappop(waiting)
        yield divisor
        for at in range(first, len(primes)):
            if number % (divisor * primes[at]) == 0:
                heapq.heappush(waiting, (divisor * primes[at], at))


def _is_prime(number: int) -> bool:
    """Miller-Rabin, for a number with none of the small primes as a factor."""
    twos = ((number - 1) & (1 - number)).bit_length() - 1
    for witness in _SMALL_PRIMES:
        power = pow(witness, number >> twos, number)
        if power != 1 and all(pow(power, 1 << step, number) != number - 1 for step in range(twos)):
            return False
    return True


def _some_factor(number: int) -> int | None:
    """Pollard's rho, with Brent's way of finding the cycle."""
    increment, anchor, walker = 1, 2, 2
    for step in range(1, _MAX_RHO_STEPS // max(number.bit_length() // 64, 1) ** 2):
        walker = (walker * walker + increment) % number
        factor = gcd(walker - anchor, number)
        if factor == number:
            increment += 1
        elif factor > 1:
            return factor
        if not step & (step - 1):
            anchor = walker
    return None
