from erpn_d2.comparison import Workload
from erpn_d2.engine import load_config


def test_inference_memory_includes_packed_weights(synthetic_dataset):
    config = load_config()
    config.device, config.weights, config.num_classes = "cpu", "", 3
    config.train_datasets = "synthetic_train"
    workload = Workload.from_config(config, "synthetic_train", (160, 160))
    workload.run_inference()
    weight_bytes = sum(parameter.nbytes for parameter in workload.model.parameters())
    plain_bytes = workload.measure_inference_memory(is_accelerated=False)
    accelerated_bytes = workload.measure_inference_memory(is_accelerated=True)
    assert weight_bytes < plain_bytes < 1.5 * weight_bytes < accelerated_bytes
