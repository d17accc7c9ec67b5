from .drawing import difference as difference, picture as picture, show as show, svg as svg
from .model import Picture as Picture
