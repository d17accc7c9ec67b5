from .converted import ConvertedTensor as ConvertedTensor
from .loading import Checkpoint as Checkpoint, load_checkpoint as load_checkpoint
