from tests import released
from tests.released.writing import write

write(released)
