task: choose_capital
tag: ferrum
dataset_path: json
dataset_kwargs: {data_files: {test: benchmarks/harness/capitals.jsonl}}
test_split: test
output_type: multiple_choice
doc_to_text: "Question: What is the capital of {{country}}?\nAnswer:"
doc_to_target: "{{choices.index(capital)}}"
doc_to_choice: choices
metric_list: [{metric: acc}, {metric: acc_norm}]
