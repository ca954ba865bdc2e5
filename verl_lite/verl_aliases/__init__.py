"""The parts of verl that users' files import. Only a supervised process puts this folder on its import path."""
