from trtforge.triton import TritonPythonModel

__all__ = ["TritonPythonModel"]
