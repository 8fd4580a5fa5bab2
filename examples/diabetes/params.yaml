alpha: 0.01
data: diabetes.csv
