"""The `spark-itask` command. Its options are public; the modules of this package are not."""
