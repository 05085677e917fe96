from dataclasses import replace

from benchmarks.targets import expect_speedup
from benchmarks.workloads import jpeg

workload = replace(
    jpeg.workload,
    description="`jpeg` from the second epoch on, with the decoded photos in a memory cache. torch has no cache.",
    targets=[expect_speedup(8)],
    contenders={
        name: contender for name, contender in jpeg.workload.contenders.items() if contender.role == "peer"
    },
)


@workload.register_headrace
def build_pipeline(sample_count, train=True):
    import stages as st

    photos = st.image_folder(jpeg.link_photos(sample_count)) | st.decode_image() | st.cache()
    return jpeg.build_crop_pipeline(photos, train)
