task: name_capital
tag: ferrum
dataset_path: json
dataset_kwargs: {data_files: {test: benchmarks/harness/capitals.jsonl}}
test_split: test
output_type: generate_until
doc_to_text: "Question: What is the capital of {{country}}?\nAnswer:"
doc_to_target: capital
fewshot_split: test
num_fewshot: 2
generation_kwargs: {until: ["\n"], max_gen_toks: 8, do_sample: false}
filter_list: [{name: stripped, filter: [{function: remove_whitespace}, {function: take_first}]}]
metric_list: [{metric: exact_match}]
