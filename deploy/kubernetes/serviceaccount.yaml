# The identity with which the DaemonSet and the jobs read the bucket, so that no key is stored.
# Give the cloud's role the right to list and read it, and then do what your cluster needs.
# NAMESPACE is where you apply these files. Pods get a change only when they are made anew.
#
# EKS, pod identity: no annotation. Install the Pod Identity Agent, and run
#   aws eks create-pod-identity-association --cluster-name CLUSTER --namespace NAMESPACE \
#     --service-account prefetchd --role-arn ROLE_ARN
# EKS, IRSA: set the first annotation. The role must trust the cluster's OIDC provider for the
#   subject system:serviceaccount:NAMESPACE:prefetchd.
# GKE: set the second, and give the member serviceAccount:PROJECT.svc.id.goog[NAMESPACE/prefetchd]
#   roles/iam.workloadIdentityUser on that Google account. Use gs:// URLs.
# AKS: set the third, give that identity a federated credential for the same subject as IRSA's, and
#   uncomment the label azure.workload.identity/use in each pod. Use az:// URLs, and put
#   AZURE_STORAGE_ACCOUNT_NAME in the secret below.
#
# Other variables, such as the endpoint and long-lived keys of your own store, go in a secret that
# may be absent. Keys there win over the identity.
#   kubectl create secret generic prefetchd-bucket --from-env-file=FILE
apiVersion: v1
kind: ServiceAccount
metadata:
  name: prefetchd
  # annotations:
  #   eks.amazonaws.com/role-arn: arn:aws:iam::ACCOUNT:role/ROLE
  #   iam.gke.io/gcp-service-account: NAME@PROJECT.iam.gserviceaccount.com
  #   azure.workload.identity/client-id: CLIENT_ID
# Nothing here calls Kubernetes' API, and workload identity does not use this token.
automountServiceAccountToken: false
