"""Fetch and decode images over HTTP: python examples/fetch_images.py

The program starts its own server on loopback, which is slow for some images and fails for others.
"""

import asyncio
import io
import time
from email.utils import mktime_tz, parsedate_tz

import aiohttp
from aiohttp import web
from aiohttp.test_utils import TestServer
from PIL import Image

import stages as st
from pipeline import Loader, StageError


def report_error(error: StageError) -> None:
    print(f"skipped {error.sample['id']}: {type(error.__cause__).__name__}")


def choose_retry(error: Exception) -> bool | float:
    """Return False to fail at once, True to retry with backoff, or the seconds to wait before a retry."""
    if not isinstance(error, aiohttp.ClientResponseError):
        return True  # a timeout or a connection error
    if error.status < 500 and error.status not in (408, 429):
        return False  # a 404, for example, would recur
    retry_after = error.headers.get("Retry-After", "") if error.headers else ""
    if retry_after.isdecimal():
        return int(retry_after)
    if retry_date := parsedate_tz(retry_after):
        return max(mktime_tz(retry_date) - time.time(), 0)
    return True


async def fetch_images(urls: list[str]) -> None:
    async with aiohttp.ClientSession(raise_for_status=True) as session:

        async def fetch_url(url: str) -> bytes:  # runs on this loop, so it can use the session
            async with session.get(url) as response:
                return await response.read()

        images = (
            st.source([{"id": image_id, "image": url} for image_id, url in enumerate(urls)])
            # With ordered=False, a slow image does not delay the others.
            | st.map(
                fetch_url,
                "image",
                concurrency=32,
                ordered=False,
                timeout=1,
                retries=1,
                retry_if=choose_retry,
                on_error=report_error,
            )
            | st.decode_image(size=64, on_error=report_error)  # in a process pool
            | st.batch(16)
        )
        async with Loader(images) as loader:
            async for batch in loader:
                # Your training step goes here: batch["image"] is uint8 (16, 64, 64, 3).
                for image_id, image in zip(batch["id"], batch["image"], strict=True):
                    print(f"image {image_id}: shape {image.shape}, brightness {image.mean():.0f}")


def create_unreliable_app() -> web.Application:
    """Serve a gray JPEG of brightness N at /N. Some values of N % 25 inject a delay or an error."""
    requested_ids = set()

    async def handle_request(request: web.Request) -> web.Response:
        image_id = int(request.match_info["image_id"])
        is_first_request = image_id not in requested_ids
        requested_ids.add(image_id)
        match image_id % 25:
            case 3:
                await asyncio.sleep(0.3)
            case 7 if is_first_request:
                raise web.HTTPServiceUnavailable
            case 9 if is_first_request:
                raise web.HTTPTooManyRequests(headers={"Retry-After": "1"})
            case 11:
                raise web.HTTPNotFound
            case 15:
                return web.Response(text="<h1>Please log in</h1>", content_type="text/html")
            case 19:
                await asyncio.Event().wait()  # never responds
        file = io.BytesIO()
        Image.new("RGB", (160, 120), (image_id,) * 3).save(file, "JPEG", quality=100)
        return web.Response(body=file.getvalue(), content_type="image/jpeg")

    app = web.Application()
    app.router.add_get("/{image_id}", handle_request)
    return app


async def main() -> None:
    async with TestServer(create_unreliable_app(), host="127.0.0.1") as server:
        await fetch_images([str(server.make_url(f"/{image_id}")) for image_id in range(100)])


if __name__ == "__main__":
    asyncio.run(main())
