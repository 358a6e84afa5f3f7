"""Private. The exceptions, which the package itself exports. Each names a cause and a remedy."""


class FmhaError(Exception):
    """Base of every error of this package."""


class InputError(FmhaError, ValueError):
    """A file, argument or tensor cannot be used. The command line exits with 2."""


class UnavailableError(FmhaError, RuntimeError):
    """Something needed (a GPU, TensorRT, the library) is missing. The command line exits with 2."""


class CheckError(FmhaError):
    """A requested check failed. The command line exits with 1."""
