"""The zoo: small modules that each show one operator or pattern, with sample inputs."""

from hexport.test_models.activations import *
from hexport.test_models.arithmetic import *
from hexport.test_models.composite import *
from hexport.test_models.convolutions import *
from hexport.test_models.matrices import *
from hexport.test_models.movement import *
from hexport.test_models.networks import *
from hexport.test_models.statistics import *
from hexport.test_models.zoo import ZOO as ZOO
from hexport.test_models.zoo import Specimen as Specimen
