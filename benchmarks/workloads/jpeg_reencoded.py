from dataclasses import replace

from benchmarks.targets import expect_speedup
from benchmarks.workloads import jpeg

workload = replace(
    jpeg.workload,
    description="`jpeg` from the second epoch on, with the photos in a disk cache as JPEGs of quality 90 and at "
    "most 512 pixels on a side. torch has no cache.",
    targets=[expect_speedup(2.5)],
    contenders={
        name: contender for name, contender in jpeg.workload.contenders.items() if contender.role == "peer"
    },
)


@workload.register_headrace
def build_pipeline(sample_count, train=True):
    import stages as st

    photos = (
        st.image_folder(jpeg.link_photos(sample_count))
        | st.decode_image(max_size=512)
        | st.encode_image(quality=90)
        | st.cache("reencoded")
    )
    return jpeg.build_crop_pipeline(photos, train)
