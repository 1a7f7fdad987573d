"""A script that downloads and prepares one TFDS data set: `prepare_tfds.py NAME DATA_DIR`."""

import sys

import tensorflow_datasets as tfds

if __name__ == "__main__":
    name, data_dir = sys.argv[1:]
    builder = tfds.builder(name, data_dir=data_dir, file_format="array_record")
    # TFDS's bucket holds TFRecord files only.
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
