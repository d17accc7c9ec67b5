from .lookup import explain as explain, topics as topics
from .model import Explanation as Explanation
