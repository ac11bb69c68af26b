"""Turns a bearer token into a Caller, for gRPC and for any other server of the hub."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

from hyperfed.errors import AuthError, HyperfedError, UnavailableError
from hyperfed_services.access.limits import Limiter
from hyperfed_services.access.reviews import CACHE_SECONDS, Reviews, claimed_account
from hyperfed_services.access.roles import ADMIN, Caller
from hyperfed_services.access.tokens import PREFIX, Tokens
from hyperfed_services.runtime.clock import Clock

_CATCH_UPS_PER_SECOND = 100


class Authenticator:
    def __init__(
        self,
        check_admin: Callable[[str], None],
        tokens: Tokens,
        catch_up: Callable[[], Awaitable[None]],
        clock: Clock,
        reviews: Reviews | None = None,
    ) -> None:
        self._clock = clock
        self._check_admin, self._tokens = check_admin, tokens
        self._catch_up, self._reviews = catch_up, reviews
        self._unknown_tokens = Limiter(_CATCH_UPS_PER_SECOND, clock)

    async def authenticate(self, token: str) -> Caller:
        """Raises AuthError for a bad token, and UnavailableError if it can't be checked now."""
        own = token.startswith(PREFIX)
        account = "" if own else claimed_account(token)
        if not (account or own):
            self._check_admin(token)
            return ADMIN
        if account and not self._reviews:
            raise AuthError("this hub has no control cluster to check a service account's token")
        try:
            caller = self._look_up(token, account)
        except AuthError:
            # Another replica may just have made the token. The limit protects etcd from bad ones.
            if self._unknown_tokens.delay():
                raise
            await self._catch_up()
            caller = self._look_up(token, account)
        if account and self._reviews:
            await self._reviews.verify(token, account)
        return caller

    def _look_up(self, token: str, account: str) -> Caller:
        return self._tokens.account(account) if account else self._tokens.bearer(token)

    def name_of(self, token: str) -> str:
        """Returns the name of a stored token, even a revoked or expired one, for the audit log."""
        grant = self._tokens.grant_of(token)
        return grant.caller.name if grant else ""

    @asynccontextmanager
    async def while_valid(self, token: str, caller: Caller) -> AsyncIterator[None]:
        """Interrupts the block with an error when the token ends or its roles change."""
        lapse = asyncio.create_task(self._lapse(token, caller), name="token-watch")
        try:
            async with self._clock.timeout(None) as scope:

                def interrupt(_: object) -> None:
                    with suppress(RuntimeError):  # The block has ended meanwhile.
                        scope.reschedule(0)

                lapse.add_done_callback(interrupt)
                yield
        except TimeoutError:
            if scope.expired():
                raise lapse.result() from None
            raise
        finally:
            lapse.cancel()

    async def _lapse(self, token: str, caller: Caller) -> HyperfedError:
        # Clients resume after UnavailableError, and a pod by then has a newer token.
        again = UnavailableError("the caller's token or roles have changed; call again")
        while True:
            changed = self._tokens.changed
            try:
                if await self.authenticate(token) != caller:
                    return again
            except HyperfedError as error:
                return again if claimed_account(token) else error
            left = caller.expires - self._clock.now() if caller.expires else CACHE_SECONDS
            with suppress(TimeoutError):
                async with self._clock.timeout(min(left, CACHE_SECONDS)):
                    await changed.wait()
