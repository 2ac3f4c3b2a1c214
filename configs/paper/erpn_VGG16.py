"""ERPN as published: ERPNb with the PSO-SVM as the object/background classifier."""
# ruff: noqa: F401

from detectron2.config import LazyCall as L

from erpn_d2.modeling import AnchorRefiner, HiddenChannels
from erpn_d2.svm import ParticleSwarm

from .erpn_b_VGG16 import dataloader, lr_multiplier, model, optimizer, train

model.proposal_generator.refiner = L(AnchorRefiner)(
    hidden_channels=L(HiddenChannels)(source={"module": "${model.proposal_generator.head}"}),
    search=L(ParticleSwarm)(
        particles=12, steps=5, c_range=[0.01, 35000.0], gamma_range=[0.0001, 32.0]
    ),
    folds=10,
    period=200,
    bank_images=32,
    max_samples=1024,
    search_samples=256,
    max_iter="${train.max_iter}",
    seed="${train.seed}",
)
