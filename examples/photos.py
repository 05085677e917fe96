"""Photos to shuffled, augmented batches: python examples/photos.py [DIRECTORY]

DIRECTORY contains one subdirectory of images for each class. Without it, synthetic images are used.
"""

import asyncio
import sys
import tempfile
import time

import stages as st
from pipeline import Loader


async def main(directory: str) -> None:
    train = (
        st.image_folder(directory)
        | st.shuffle()
        | st.decode_image(size=224, crop="random", flip=True)  # in a process pool
        | st.batch(64)
        | st.prefetch(4)
    )

    async with Loader(train, seed=0) as loader:
        for epoch in range(5):
            image_count = 0
            start_time = time.perf_counter()
            async for batch in loader:
                # Your training step goes here.
                # batch["image"] is uint8 (64, 224, 224, 3), batch["label"] int64 (64,).
                image_count += len(batch["image"])
            images_per_second = image_count / (time.perf_counter() - start_time)
            print(f"epoch {epoch}: {image_count} images, {images_per_second:,.0f} images/s")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        asyncio.run(main(sys.argv[1]))
    else:
        from synthetic_images import write_synthetic_images

        with tempfile.TemporaryDirectory() as temporary_directory:
            write_synthetic_images(temporary_directory)
            asyncio.run(main(temporary_directory))
