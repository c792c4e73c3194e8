"""The encoder-decoder Transformer for JAX: pure Flax modules and a translation toolkit.

The names here are the public interface. Each is imported when it is first used, so importing the
package starts no backend and loads neither Orbax nor the command line.
"""

import lazy_loader

__version__ = "0.3.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
