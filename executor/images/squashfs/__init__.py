"""Images that are one squashfs file, and are run where they lie: enroot's and Apptainer's."""
