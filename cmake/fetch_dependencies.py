"""Install the packages whose headers and tools the build needs into a prefix.

ONNX Runtime's headers are in no wheel, so they and the rest come from conda-forge. Packages are
cached per user; nothing from them is linked at run time.
"""

import asyncio
import os
import sys
from pathlib import Path

import rattler

PACKAGES = (
    "cuda-cudart-dev_linux-64 ==13.0.96",
    "cuda-driver-dev_linux-64 ==13.0.96",  # a stub of libcuda, for linking the examples
    "dlpack ==1.3",
    "flatbuffers ==25.12.19",
    "gtest ==1.14.0 h00ab1b0_1",
    "libgcc ==14.3.0",  # with libstdcxx, lets flatc run on older systems
    "libstdcxx ==14.3.0",
    "nlohmann_json ==3.12.0",
    "onnxruntime-cpp ==1.24.2 *_cpu",
    "xxhash ==0.8.3",
)


async def install(prefix: Path) -> None:
    gateway = rattler.Gateway()
    records = []
    for spec in PACKAGES:
        found = await gateway.query(
            ["conda-forge"], ["linux-64", "noarch"], [spec], recursive=False
        )
        builds = [record for subdir in found for record in subdir]
        if not builds:
            sys.exit(f"conda-forge has no package that matches '{spec}'")
        records.append(max(builds, key=lambda record: record.build_number))
    await rattler.install(records, prefix, show_progress=False, execute_link_scripts=False)


def main() -> None:
    prefix = Path(sys.argv[1])
    stamp, wanted = prefix / "packages.txt", "\n".join(PACKAGES)
    if not stamp.exists() or stamp.read_text() != wanted:
        asyncio.run(install(prefix))
        stamp.write_text(wanted)
        # rattler's threads cannot be joined, and may crash an interpreter that is shutting down.
        os._exit(0)


if __name__ == "__main__":
    main()
